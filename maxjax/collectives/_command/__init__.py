"""The parts of `python -m maxjax.collectives`, which times and checks collectives."""
