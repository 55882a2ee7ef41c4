"""maxjax's speed and memory, as ratios to its peers. Run `python -m benchmarks --help`."""
