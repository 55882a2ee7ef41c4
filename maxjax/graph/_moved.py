"""The private modules of `maxjax.graph` that stored pickles name, and where they are now."""

import sys

from maxjax._checkpoints import files, open_file, stored
from maxjax._graph import sampling, sharding

sys.modules["maxjax.graph._sampling"] = sampling
sys.modules["maxjax.graph._sharding"] = sharding
sys.modules["maxjax.graph.weights._files"] = files
sys.modules["maxjax.graph.weights._open_file"] = open_file
sys.modules["maxjax.graph.weights._stored"] = stored
