"""The convolution layers."""

from collections.abc import Iterable
from typing import Any, ClassVar

from maxjax import random
from maxjax._dispatch.handles import shape_of
from maxjax._kit.roles import Ints
from maxjax._kit.shapes import is_tensor, show
from maxjax._types.arrays import TensorLike
from maxjax._types.device import DeviceLike, DeviceRef
from maxjax._types.dim import Length
from maxjax._types.habits import explains_bad_calls
from maxjax._types.layouts import ConvInputLayout, FilterLayout
from maxjax.dtype import DTypeLike
from maxjax.errors import ShapeError
from maxjax.nn._checks import conv_window, grouped
from maxjax.nn.module import Module
from maxjax.ops.convolution import conv1d, conv2d
from maxjax.tensor import Tensor

__all__ = ["Conv1d", "Conv2d"]


class _Conv(Module[[TensorLike], Any]):
    """A convolution over `_axes` axes."""

    _axes: ClassVar[int]

    @explains_bad_calls
    def __init__(
        self,
        kernel_size: Ints,
        in_channels: int,
        out_channels: int,
        dtype: DTypeLike | None = None,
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
        self.kernel_size, self.stride, self.padding, self.dilation = window
        self.num_groups, self.in_channels, self.out_channels = grouped(
            self, num_groups, in_channels=in_channels, out_channels=out_channels
        )
        self.permute, self.name = permute, name
        if device is not None:
            self.device = DeviceRef.from_device(device).to_device()
        inputs, outputs = self.in_channels // self.num_groups, self.out_channels
        kernel = self.kernel_size
        shape = (outputs, inputs, *kernel) if permute else (*kernel, inputs, outputs)
        self.weight: Tensor = random.normal(shape, dtype=dtype, device=device)
        self.bias: Any = random.normal([outputs], dtype=dtype, device=device) if has_bias else 0

    def _check_layout(self, shape: tuple[Length, ...]) -> None:
        """Advises `permute`, where the op's error would name arguments the layer lacks."""
        own, other = (1, self._axes + 1) if self.permute else (self._axes + 1, 1)
        channels = shape_of(self.weight)[1 if self.permute else -2] * self.num_groups
        if len(shape) == self._axes + 2 and shape[own] != channels == shape[other]:
            raise ShapeError(
                f"Conv{self._axes}d: axis {own} of the input must match in_channels, {channels}, "
                f"got shape {show(shape)}.\nFor channels-{'last' if self.permute else 'first'} "
                f"inputs, build the layer with permute={not self.permute}."
            )

    def forward(self, x: Any) -> Tensor:
        if is_tensor(x):
            self._check_layout(shape_of(x))
        return (conv1d if self._axes == 1 else conv2d)(
            x,
            self.weight,
            self.stride,
            self.dilation,
            self.padding,
            self.num_groups,
            self.bias if is_tensor(self.bias) else None,
            ConvInputLayout.NCHW if self.permute else ConvInputLayout.NHWC,
            FilterLayout.FCRS if self.permute else FilterLayout.RSCF,
        )

    def __rich_repr__(self) -> Iterable[object]:
        yield "kernel_size", self.kernel_size
        yield "in_channels", self.in_channels
        yield "out_channels", self.out_channels
        yield "stride", self.stride, (1,) * self._axes
        yield "padding", self.padding, (0, 0) * self._axes
        yield "dilation", self.dilation, (1,) * self._axes
        yield "num_groups", self.num_groups, 1
        yield "has_bias", is_tensor(self.bias), False
        yield "permute", self.permute, False


class Conv1d(_Conv):
    """Applies `F.conv1d` to `[batch, length, channels]` sequences. Its arguments are `Conv2d`'s.

    Args:
        padding: An int or (left, right).
        permute: Use PyTorch's layouts: sequences are `[batch, channels, length]`, and the weight
            is `[out_channels, in_channels / num_groups, kernel_size]`.

    Attributes:
        weight: `[kernel_size, in_channels / num_groups, out_channels]`, standard normal at first.
        bias: `[out_channels]`, likewise; or the int 0 if there is none.

    Example:
        >>> from maxjax import nn
        >>> print(nn.Conv1d(3, 1, 16, stride=2, padding=1)(Tensor.ones([2, 8, 1])).shape)
        [2, 4, 16]
    """

    _axes = 1


class Conv2d(_Conv):
    """Applies `F.conv2d` to `[batch, height, width, channels]` images.

    Args:
        kernel_size: An int or (height, width), as are `stride` and `dilation`.
        padding: An int, (height, width) or (top, bottom, left, right).
        permute: Use PyTorch's layouts: images are `[batch, channels, height, width]`, and the
            weight is `[out_channels, in_channels / num_groups, height, width]`.
        name: Kept as an attribute. It is no part of the parameters' names.

    Attributes:
        weight: `[height, width, in_channels / num_groups, out_channels]`, standard normal at first.
        bias: `[out_channels]`, likewise; or the int 0 if there is none.

    Example:
        >>> from maxjax import nn
        >>> print(nn.Conv2d(3, 1, 16, padding=1)(Tensor.ones([2, 8, 8, 1])).shape)
        [2, 8, 8, 16]
    """

    _axes = 2
