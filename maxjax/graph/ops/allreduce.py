"""Summing across devices."""

from maxjax import functional as F
from maxjax.graph.value import on_values

__all__ = ["sum"]

sum = on_values(F.allreduce_sum)
