"""Normalizing the last axis by its mean and variance."""

from collections.abc import Sequence
from typing import Any

from maxjax._graph.value import TensorValue, on_values
from maxjax._graph.weight import Weight
from maxjax._types.device import DeviceLike, DeviceRef
from maxjax.dtype import DType, DTypeLike
from maxjax.graph.nn._parts import Replicable, as_input, device_list, value_on
from maxjax.graph.nn.layer import Module
from maxjax.nn._checks import check_axis_size
from maxjax.nn._functions import layer_norm

__all__ = ["ConstantLayerNorm", "LayerNorm"]


class LayerNorm(Replicable):
    """Gives the last axis mean 0 and variance 1, then scales and shifts it, in float32 at least.

    Attributes:
        weight: `[dims]`, on the first of `devices`.
        bias: Likewise, or None.
    """

    def __init__(
        self,
        dims: int,
        devices: Sequence[DeviceLike],
        dtype: DTypeLike,
        eps: float = 1e-5,
        use_bias: bool = True,
    ) -> None:
        self.devices = device_list(self, devices)
        self.dim, self.dtype, self.eps, self.use_bias = dims, DType(dtype), eps, use_bias
        self.weight = Weight("weight", dtype, [dims], self.devices[0])
        self.bias = Weight("bias", dtype, [dims], self.devices[0]) if use_bias else None

    def __call__(self, input: Any) -> TensorValue:
        return _normalize(self, as_input(input), self.weight, self.bias)


class ConstantLayerNorm(Module):
    """A `LayerNorm` without weights, which neither scales nor shifts."""

    def __init__(self, dims: int, device: DeviceLike, dtype: DTypeLike, eps: float = 1e-5) -> None:
        self.device = DeviceRef.from_device(device)
        self.dim, self.dtype, self.eps = dims, DType(dtype), eps

    def __call__(self, input: Any) -> TensorValue:
        return _normalize(self, as_input(input), None, None)


def _normalize(
    layer: LayerNorm | ConstantLayerNorm, x: TensorValue, *weights: Weight | None
) -> TensorValue:
    check_axis_size(layer, x, -1, layer.dim, "dims")
    gamma, beta = (value_on(x.device, weight) for weight in weights)
    return on_values(layer_norm)(x, gamma, beta, layer.eps, keep_dtype=x.dtype == DType.float64)
