"""maxjax's speed and memory, as ratios to its peers. Run `python -m benchmarks --help`."""

import sys
from pathlib import Path

# The models that are measured are the examples, which import each other as scripts do.
EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.append(str(EXAMPLES))
