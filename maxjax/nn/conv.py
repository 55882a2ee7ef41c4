"""The convolution layer."""

from collections.abc import Iterable
from typing import Any

from maxjax import functional as F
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
from maxjax.errors import ArgumentError, ShapeError
from maxjax.nn._checks import count
from maxjax.nn.module import Module
from maxjax.tensor import Tensor

__all__ = ["Conv2d"]


class Conv2d(Module[[TensorLike], Any]):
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
        self.kernel_size = self._spread("kernel_size", kernel_size, 2, least=1)
        self.in_channels = count(self, "in_channels", in_channels)
        self.out_channels = count(self, "out_channels", out_channels)
        self.stride = self._spread("stride", stride, 2, least=1)
        self.padding = self._spread("padding", padding, 4, least=0)
        self.dilation = self._spread("dilation", dilation, 2, least=1)
        self.num_groups = count(self, "num_groups", num_groups, least=1)
        self.permute = permute
        self.name = name
        if self.in_channels % self.num_groups or self.out_channels % self.num_groups:
            raise ArgumentError(
                f"Conv2d: num_groups must divide in_channels, {in_channels}, and out_channels, "
                f"{out_channels}, got {num_groups}."
            )
        if device is not None:
            self.device = DeviceRef.from_device(device).to_device()
        inputs, outputs = self.in_channels // self.num_groups, self.out_channels
        kernel = self.kernel_size
        shape = (outputs, inputs, *kernel) if permute else (*kernel, inputs, outputs)
        self.weight: Tensor = random.normal(shape, dtype=dtype, device=device)
        self.bias: Any = random.normal([outputs], dtype=dtype, device=device) if has_bias else 0

    def _spread(self, argument: str, value: Ints, length: int, least: int) -> tuple[int, ...]:
        """Returns `length` ints, repeating each of those given."""
        given = list(value) if isinstance(value, Iterable) else [value]
        if len(given) not in (1, 2, length):
            allowed = "1 or 2" if length == 2 else "1, 2 or 4"
            raise ArgumentError(f"Conv2d: {argument} must be {allowed} ints, got {value!r}.")
        repeats = range(length // len(given))
        return tuple(count(self, argument, item, least) for item in given for _ in repeats)

    def _check_layout(self, shape: tuple[Length, ...]) -> None:
        """Advises `permute`, where the error of `F.conv2d` would name arguments the layer lacks."""
        own, other = (1, 3) if self.permute else (3, 1)
        channels = shape_of(self.weight)[1 if self.permute else 2] * self.num_groups
        if len(shape) == 4 and shape[own] != channels == shape[other]:
            raise ShapeError(
                f"Conv2d: axis {own} of the input must match in_channels, {channels}, got shape "
                f"{show(shape)}.\nFor channels-{'last' if self.permute else 'first'} images, "
                f"build the layer with permute={not self.permute}."
            )

    def forward(self, x: Any) -> Tensor:
        if is_tensor(x):
            self._check_layout(shape_of(x))
        return F.conv2d(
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
        yield "stride", self.stride, (1, 1)
        yield "padding", self.padding, (0, 0, 0, 0)
        yield "dilation", self.dilation, (1, 1)
        yield "num_groups", self.num_groups, 1
        yield "has_bias", is_tensor(self.bias), False
        yield "permute", self.permute, False
