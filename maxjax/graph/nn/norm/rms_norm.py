"""Normalizing the last axis by its root mean square."""

from typing import Any

from maxjax._graph.value import TensorValue
from maxjax._graph.weight import Weight
from maxjax._types.device import DeviceRef
from maxjax.dtype import DType, DTypeLike
from maxjax.graph import ops
from maxjax.graph.nn._parts import Replicable, as_input, value_on
from maxjax.nn._checks import check_axis_size

__all__ = ["RMSNorm"]


class RMSNorm(Replicable):
    """Applies `F.rms_norm`, with the weight cast to the input's dtype.

    Attributes:
        weight: `[dim]`, on the CPU.
    """

    def __init__(
        self,
        dim: int,
        dtype: DTypeLike,
        eps: float = 1e-6,
        weight_offset: float = 0.0,
        multiply_before_cast: bool = True,
    ) -> None:
        self.dim, self.dtype, self.eps = dim, DType(dtype), eps
        self.weight_offset, self.multiply_before_cast = weight_offset, multiply_before_cast
        self.weight = Weight("weight", dtype, [dim], DeviceRef.CPU())

    def __call__(self, x: Any) -> TensorValue:
        x = as_input(x)
        weight = value_on(x.device, self.weight)
        check_axis_size(self, x, -1, weight.shape[0], "dim")
        weight = weight.cast(x.dtype) if x.dtype.is_float() else weight
        return ops.rms_norm(x, weight, self.eps, self.weight_offset, self.multiply_before_cast)
