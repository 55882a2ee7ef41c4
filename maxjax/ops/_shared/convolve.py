"""Computes convolutions, on operands that have been checked and put in canonical order.

`x` is `[batch, *image, channels]`, `filter` is `[*kernel, C, F]`, and they have one dtype.
16-bit floats give float32, so that the caller rounds once, after the bias.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.dtypes import at_least_float32, is_inexact, precision
from maxjax.ops._shared.rereading import rereading
from maxjax.ops._shared.sliding import SlidingWindow, pad_axis, take_windows
from maxjax.ops._tuned import depthwise, pointwise, transposed_conv


@depthwise.by_gathers
@depthwise.by_taps
@pointwise.by_product
def convolve(
    x: Array,
    filter: Array,
    windows: Sequence[SlidingWindow],
    groups: int = 1,
    spacing: Sequence[int] | None = None,
) -> Array:
    """Cross-correlates `x`, its pixels set `spacing` apart, with `filter`."""
    spacing = spacing or [1] * len(windows)
    if not is_inexact(x.dtype):
        return _convolve_integers(x, filter, windows, groups, spacing)
    image = "QRS"[-len(windows) :]
    return lax.conv_general_dilated(
        at_least_float32(x),
        at_least_float32(filter),
        window_strides=[window.stride for window in windows],
        padding=[(window.before, window.after) for window in windows],
        lhs_dilation=spacing,
        rhs_dilation=[window.dilation for window in windows],
        dimension_numbers=(f"N{image}C", f"{image}IO", f"N{image}C"),
        feature_group_count=groups,
        precision=precision(),
    )


@rereading
@transposed_conv.by_channels
@transposed_conv.by_phases
def convolve_transposed(x: Array, filter: Array, windows: Sequence[SlidingWindow]) -> Array:
    """Spreads each pixel of `x` over a window, from F channels to C.

    The windows' padding crops the result, and extends it where negative.
    """
    full = [
        SlidingWindow(w.size, 1, w.dilation, w.span - 1 - w.before, w.span - 1 - w.after)
        for w in windows
    ]
    mirrored = lax.rev(filter, range(len(windows))).swapaxes(-1, -2)
    return convolve(x, mirrored, full, 1, [window.stride for window in windows])


def _convolve_integers(
    x: Array, filter: Array, windows: Sequence[SlidingWindow], groups: int, spacing: Sequence[int]
) -> Array:
    # XLA's integer convolution is not on every platform, but its integer product is.
    for axis in range(len(windows), 0, -1):
        window = windows[axis - 1]
        x = take_windows(pad_axis(x, axis, window, spacing=spacing[axis - 1]), axis, window)
    *kernel, inputs, outputs = filter.shape
    patches = x.reshape(*x.shape[:-1], groups, inputs)
    filters = filter.reshape(*kernel, inputs, groups, outputs // groups)
    formula = "nhrwsgc,rscgf->nhwgf" if len(windows) == 2 else "ndqhrwsgc,qrscgf->ndhwgf"
    result = jnp.einsum(formula, patches, filters)
    return result.reshape(*result.shape[:-2], outputs)
