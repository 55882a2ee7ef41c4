"""Records a JAX function as ops, for `F.from_jax`. `opening.py` takes the steps in order.

1. `tracing.py` has JAX trace the function at symbolic sizes, and notes for which that is right.
2. `reading.py` turns each primitive into `Term`s, by its entry in `table/`, or into a box.
   Entries look back at their operands for what `patterns/` knows, such as attention.
3. `recording.py` calls the ops of the terms that the results need.
"""
