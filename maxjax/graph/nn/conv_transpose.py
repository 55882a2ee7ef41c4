"""The transposed convolution layers."""

from collections.abc import Iterable
from typing import Any

from maxjax._graph.value import TensorValue
from maxjax._graph.weight import Weight
from maxjax._kit.roles import Ints
from maxjax._types.device import DeviceLike, DeviceRef
from maxjax._types.layouts import ConvInputLayout, FilterLayout
from maxjax.dtype import DTypeLike
from maxjax.graph import ops
from maxjax.graph.nn._parts import as_input, named, value_on
from maxjax.graph.nn.layer import Module

__all__ = ["ConvTranspose1d", "WeightNormConvTranspose1d"]


def _with_height(option: Ints, *for_height: int) -> tuple[int, ...]:
    if isinstance(option, Iterable):
        return tuple(option)
    return *for_height, *[option] * len(for_height)


class ConvTranspose1d(Module):
    """Applies `F.conv2d_transpose` to `[batch, length, channels]` sequences, as images of one row.

    An int for `stride`, `padding`, `dilation` or `output_padding` applies to the length. A tuple
    goes to the op as it is.

    Args:
        length: That of the kernel.
        permute: Use PyTorch's layouts: `[batch, channels, length]`, and for the weight
            `[in_channels, out_channels, length]`.

    Attributes:
        weight: `[length, out_channels, in_channels]`.
        bias: `[out_channels]`, or None.
    """

    bias: Weight | None = None

    def __init__(
        self,
        length: int,
        in_channels: int,
        out_channels: int,
        dtype: DTypeLike,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        output_padding: Ints = 0,
        device: DeviceLike | None = None,
        has_bias: bool = False,
        permute: bool = False,
        name: str | None = None,
    ) -> None:
        self.stride, self.dilation = _with_height(stride, 1), _with_height(dilation, 1)
        self.padding = _with_height(padding, 0, 0)
        self.output_padding = _with_height(output_padding, 0)
        self.device, self.permute = DeviceRef.from_device(device or DeviceRef.CPU()), permute
        shape = (length, out_channels, in_channels)[:: -1 if permute else 1]
        self._hold(Weight(named(name, "weight"), dtype, shape, self.device))
        if has_bias:
            self.bias = Weight(named(name, "bias"), dtype, [out_channels], self.device)

    def _hold(self, weight: Weight) -> None:
        self.weight = weight

    def _filter(self, device: DeviceRef) -> TensorValue:
        return value_on(device, self.weight)

    def __call__(self, x: Any) -> TensorValue:
        x, height = as_input(x), 2 if self.permute else 1
        return ops.conv2d_transpose(
            x.unsqueeze(height),
            self._filter(x.device).unsqueeze(2 if self.permute else 0),
            self.stride,
            self.dilation,
            self.padding,
            self.output_padding,
            value_on(x.device, self.bias),
            ConvInputLayout.NCHW if self.permute else ConvInputLayout.NHWC,
            FilterLayout.CFRS if self.permute else FilterLayout.RSCF,
        ).squeeze(height)


class WeightNormConvTranspose1d(ConvTranspose1d):
    """A `ConvTranspose1d` whose weight is `g * v / |v|`, with a norm for each input channel.

    Attributes:
        weight_g: `[in_channels, 1, 1]`.
        weight_v: Shaped as the weight of a `ConvTranspose1d`.
    """

    def _hold(self, weight: Weight) -> None:
        gains = weight.shape[0 if self.permute else 2], 1, 1
        self.weight_g = Weight(f"{weight.name}_g", weight.dtype, gains, self.device)
        self.weight_v = Weight(f"{weight.name}_v", weight.dtype, weight.shape, self.device)

    def _filter(self, device: DeviceRef) -> TensorValue:
        g, v = value_on(device, self.weight_g), value_on(device, self.weight_v)
        g, axes = (g, (1, 2)) if self.permute else (g.reshape([1, 1, -1]), (0, 1))
        return v * (g / ops.vector_norm(v, axis=axes, keepdims=True))
