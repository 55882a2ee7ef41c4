"""Convolutions and pools, in any layout. The ops get views with the channels last."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import lax

from maxjax._kit.dtypes import is_float, is_inexact
from maxjax._kit.op import Spec
from maxjax._kit.padding import lowest
from maxjax._kit.shapes import is_static
from maxjax._types.dim import Length
from maxjax.ops import arithmetic, convolution, pooling
from maxjax.ops._jaxpr.building import cast, padded
from maxjax.ops._jaxpr.equations import Equation, entry
from maxjax.ops._jaxpr.table.reductions import mirrored
from maxjax.ops._jaxpr.terms import Unsupported, View, call, constant, dense, merged, split

_Padding = Sequence[tuple[Length, Length]]
_CONVOLUTIONS = {1: convolution.conv1d, 2: convolution.conv2d, 3: convolution.conv3d}


@entry("conv_general_dilated")
def _convolution(
    equation: Equation,
    x: View,
    filter: View,
    *,
    window_strides: Sequence[int],
    padding: _Padding,
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    **_: object,
) -> View:
    counts = (*window_strides, *lhs_dilation, *rhs_dilation, feature_group_count)
    is_usual = len(padding) in _CONVOLUTIONS and batch_group_count == 1 and x.dtype != bool
    if not (is_usual and all(map(is_static, counts))) or 0 in (*x.shape, *equation.shape):
        raise Unsupported
    (batch, channels, *image), (outputs, inputs, *taps), result = dimension_numbers
    x = cast(x, equation.dtype).picked([batch, *image, channels])
    filter = filter if is_inexact(x.dtype) else cast(filter, x.dtype)
    sides = [side for pair in padding for side in pair]
    if max(lhs_dilation) > 1 or not all(is_static(side) and side >= 0 for side in sides):
        widths = ((*pair, step - 1) for pair, step in zip(padding, lhs_dilation, strict=True))
        x = padded(x, constant(0, x.dtype), [(0, 0, 0), *widths, (0, 0, 0)])
        sides = [0] * len(sides)
    places = [result[0], *result[2:], result[1]]
    y = call(
        _CONVOLUTIONS[len(padding)],
        Spec(tuple(equation.shape[axis] for axis in places), equation.dtype),
        x,
        dense(filter.picked([*taps, inputs, outputs])),
        stride=window_strides,
        dilation=rhs_dilation,
        padding=sides,
        groups=feature_group_count,
    )
    return y.placed(places, equation.shape)


@entry("reduce_window_max", "reduce_window_min", "reduce_window_sum")
def _pool(
    equation: Equation,
    x: View,
    *,
    window_dimensions: Sequence[Length],
    window_strides: Sequence[Length],
    padding: _Padding,
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> View:
    is_sum, is_min = (equation.name.endswith(end) for end in ("sum", "min"))
    is_usual = is_float(x.dtype) or (x.dtype.kind in "iu" and not is_sum)
    if not is_usual or 0 in (*x.shape, *equation.shape):
        raise Unsupported
    x = mirrored(x) if is_min else x
    widths = [(*pair, step - 1) for pair, step in zip(padding, base_dilation, strict=True)]
    # The op pads both sides of an axis alike, and so saves a copy.
    own = [a if is_static(a) and a == b > 0 and not gap else 0 for a, b, gap in widths]
    widths = [(0, 0, 0) if margin else width for margin, width in zip(own, widths, strict=True)]
    x = padded(x, constant(0 if is_sum else lowest(x.dtype), x.dtype), widths)
    # A window as long as the axis needs no step, which may then be a named size.
    steps = [1 if n == 1 else step for n, step in zip(equation.shape, window_strides, strict=True)]
    if not all(map(is_static, steps)):
        raise Unsupported
    windows = list(zip(window_dimensions, steps, window_dilation, own, strict=True))
    pooled = [axis for axis, window in enumerate(windows) if window != (1, 1, window[2], 0)]
    for first in range(0, len(pooled), 2):
        axes = pooled[first : first + 2]
        shape = tuple(equation.shape[i] if i in axes else n for i, n in enumerate(x.shape))
        x = _pool_along(x, axes, [windows[axis] for axis in axes], shape, is_sum)
    return mirrored(x) if is_min else x


def _pool_along(
    x: View,
    axes: Sequence[int],
    windows: Sequence[tuple[Length, ...]],
    shape: tuple[Length, ...],
    is_sum: bool,
) -> View:
    """Pools one or two axes. The one that is last in memory, if it is another, is the channels."""
    channels = [axis for axis in x.varying[-1:] if axis not in axes]
    batch = [axis for axis in range(len(shape)) if axis not in (*axes, *channels)]
    groups = batch, axes[:-1], axes[-1:], channels
    size, *others = zip(*[(1, 1, 1, 0)] * (2 - len(axes)), *windows, strict=True)
    options = dict(zip(("stride", "dilation", "padding"), others, strict=True))

    def record(images: object) -> object:
        pool: Callable[..., object] = pooling.avg_pool2d if is_sum else pooling.max_pool2d
        pooled = pool(images, size, **options)
        return arithmetic.mul(pooled, math.prod(size)) if is_sum else pooled

    sizes = tuple(math.prod(shape[axis] for axis in group) for group in groups)
    return split(call(record, Spec(sizes, np.dtype(x.dtype)), merged(x, *groups)), shape, *groups)
