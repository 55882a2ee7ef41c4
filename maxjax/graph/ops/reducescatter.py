"""Summing across devices, with a part of the sum left on each."""

from maxjax import functional as F
from maxjax._graph.value import on_values

__all__ = ["sum"]

sum = on_values(F.reduce_scatter)
