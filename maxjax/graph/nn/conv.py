"""The convolution layers."""

from typing import Any, ClassVar

from maxjax._graph.value import TensorValue, on_values
from maxjax._graph.weight import Weight
from maxjax._kit.roles import Ints
from maxjax._types.device import DeviceLike, DeviceRef
from maxjax._types.layouts import ConvInputLayout, FilterLayout
from maxjax.dtype import DType, DTypeLike
from maxjax.graph.nn._parts import Replicable, as_input, named, value_on
from maxjax.graph.nn.layer import Module
from maxjax.nn._checks import conv_window, grouped
from maxjax.ops.convolution import conv1d, conv2d, conv3d

__all__ = ["Conv1D", "Conv2d", "Conv3D"]

# By the number of axes: the op, its own layout of a filter, and PyTorch's.
_FORMS = {
    1: (conv1d, FilterLayout.RSCF, FilterLayout.FCRS),
    2: (conv2d, FilterLayout.RSCF, FilterLayout.FCRS),
    3: (conv3d, FilterLayout.QRSCF, FilterLayout.FCQRS),
}


class _Conv(Module):
    """A convolution over `_axes` axes."""

    _axes: ClassVar[int]
    bias: Weight | None = None

    def __init__(
        self,
        kernel_size: Ints,
        in_channels: int,
        out_channels: int,
        dtype: DTypeLike,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        num_groups: int = 1,
        device: DeviceLike | None = None,
        has_bias: bool = False,
        permute: bool = False,
        name: str | None = None,
    ) -> None:
        window = conv_window(self, self._axes, kernel_size, stride, padding, dilation)
        kernel, strides, self.padding, dilations = window
        self.kernel_size, self.stride, self.dilation = (
            sizes if self._axes > 1 else sizes[0] for sizes in (kernel, strides, dilations)
        )
        self.num_groups, self.in_channels, self.out_channels = grouped(
            self, num_groups, in_channels=in_channels, out_channels=out_channels
        )
        self.dtype, self.permute = DType(dtype), permute
        self.device = DeviceRef.from_device(device or DeviceRef.CPU())
        inputs, outputs = self.in_channels // self.num_groups, self.out_channels
        shape = (outputs, inputs, *kernel) if permute else (*kernel, inputs, outputs)
        self.filter = Weight(named(name, "weight"), dtype, shape, self.device)
        if has_bias:
            self.bias = Weight(named(name, "bias"), dtype, [outputs], self.device)

    def __call__(self, x: Any) -> TensorValue:
        x, (convolve, own_layout, torch_layout) = as_input(x), _FORMS[self._axes]
        return on_values(convolve)(
            x,
            value_on(x.device, self.filter),
            self.stride,
            self.dilation,
            self.padding,
            self.num_groups,
            value_on(x.device, self.bias),
            ConvInputLayout.NCHW if self.permute else ConvInputLayout.NHWC,
            torch_layout if self.permute else own_layout,
        )


class Conv1D(_Conv):
    """Convolves `[batch, length, channels]` sequences.

    Args:
        padding: An int or (left, right).
        permute: Use PyTorch's layouts: `[batch, channels, length]`, and for the weight
            `[out_channels, in_channels / num_groups, kernel_size]`.

    Attributes:
        filter: The Weight named `weight`, `[kernel_size, in_channels / num_groups, out_channels]`.
        bias: `[out_channels]`, or None.
    """

    _axes = 1


class Conv2d(_Conv, Replicable):
    """As `Conv1D`, for `[batch, height, width, channels]` images.

    Args:
        kernel_size: An int or (height, width), as are `stride` and `dilation`.
        padding: An int, (height, width) or (top, bottom, left, right).
    """

    _axes = 2


class Conv3D(_Conv):
    """As `Conv1D`, for `[batch, depth, height, width, channels]` volumes.

    Args:
        stride: An int or three, as is `dilation`.
        padding: An int, three, or (front, back, top, bottom, left, right).
    """

    _axes = 3

    def __init__(
        self,
        depth: int,
        height: int,
        width: int,
        in_channels: int,
        out_channels: int,
        dtype: DTypeLike,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        num_groups: int = 1,
        device: DeviceLike | None = None,
        has_bias: bool = False,
        permute: bool = False,
        name: str | None = None,
    ) -> None:
        options = stride, padding, dilation, num_groups, device, has_bias, permute, name
        super().__init__((depth, height, width), in_channels, out_channels, dtype, *options)
