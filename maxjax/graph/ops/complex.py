"""Complex numbers as a last axis of two."""

from maxjax import functional as F
from maxjax._graph.value import on_values

__all__ = ["as_interleaved_complex", "mul"]

as_interleaved_complex = on_values(F.as_interleaved_complex)
mul = on_values(F.complex_mul)
