"""Summing across devices, with a part of the sum left on each."""

from maxjax import functional as F
from maxjax.graph.ops._values import on_values

__all__ = ["sum"]

sum = on_values(F.reduce_scatter)
