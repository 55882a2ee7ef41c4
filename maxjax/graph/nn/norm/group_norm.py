"""Normalizing groups of channels."""

from typing import Any

from maxjax._graph.value import TensorValue, on_values
from maxjax._graph.weight import Weight
from maxjax._types.device import DeviceLike, DeviceRef, accelerator_count
from maxjax.dtype import DType
from maxjax.graph.nn._parts import as_input, value_on
from maxjax.graph.nn.layer import Module
from maxjax.nn._checks import check_axis_size, grouped
from maxjax.nn._functions import group_norm

__all__ = ["GroupNorm"]


class GroupNorm(Module):
    """Normalizes groups of consecutive channels of a `[batch, channels, ...]` input.

    Args:
        device: By default the first GPU, or the CPU if there is none.

    Attributes:
        weight: `[num_channels]`, in float32; or None if not `affine`.
        bias: Likewise.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: DeviceLike | None = None,
    ) -> None:
        self.num_groups, self.num_channels = grouped(self, num_groups, num_channels=num_channels)
        self.eps, self.affine = eps, affine
        self.device = DeviceRef.from_device(
            device or DeviceRef("gpu" if accelerator_count() else "cpu")
        )
        self.weight, self.bias = (
            Weight(name, DType.float32, [num_channels], self.device) if affine else None
            for name in ("weight", "bias")
        )

    def __call__(self, x: Any) -> TensorValue:
        x = as_input(x)
        check_axis_size(self, x, 1, self.num_channels, "num_channels")
        weight, bias = value_on(x.device, self.weight), value_on(x.device, self.bias)
        return on_values(group_norm)(x, weight, bias, self.num_groups, self.eps)
