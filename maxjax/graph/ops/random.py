"""Random draws of a given `TensorType`. Without `set_seed`, each run draws new numbers."""

from maxjax._graph.value import on_values
from maxjax.random import gaussian_like, set_seed, uniform_like

__all__ = ["gaussian", "normal", "set_seed", "uniform"]

uniform = on_values(uniform_like)
gaussian = normal = on_values(gaussian_like)
