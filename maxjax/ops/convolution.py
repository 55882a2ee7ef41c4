"""Convolutions over sequences, images and volumes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from maxjax._dispatch.define import op_with
from maxjax._kit.dtypes import at_least_float32, common_dtype, is_inexact, precision, promote
from maxjax._kit.op import Spec
from maxjax._kit.padding import is_padded, true_shape, with_tail
from maxjax._kit.roles import Ints, Operand
from maxjax._kit.traits import Mixes
from maxjax._types.dim import Length
from maxjax._types.layouts import ConvInputLayout, FilterLayout
from maxjax.ops._shared.conv_plan import ConvPlan, check_operands, make_plan
from maxjax.ops._shared.rereading import rereading
from maxjax.ops._shared.sliding import SlidingWindow, add_windows, pad_axis, take_windows
from maxjax.ops._tuned import taps, tensor_cores, transposed_conv

_Windows = list[SlidingWindow]


def _convolution_rule(rank: int, x: Spec, filter: Spec, *options: Any) -> Spec:
    stride, dilation, padding, groups, bias, input_layout, filter_layout = options
    plan = make_plan(rank, stride, dilation, padding, groups, input_layout, filter_layout)
    return _result_type(plan, x, filter, bias)


def _transposed_rule(rank: int, x: Spec, filter: Spec, *options: Any) -> Spec:
    stride, dilation, padding, output_paddings, bias, input_layout, filter_layout = options
    layouts = input_layout, filter_layout
    plan = make_plan(rank, stride, dilation, padding, 1, *layouts, output_paddings)
    return _result_type(plan, x, filter, bias)


@op_with(rule=partial(_convolution_rule, 1), axes=Mixes(None, 0, exact="filter"), rowwise=True)
def conv1d(
    x: Operand,
    filter: Operand,
    stride: Ints = 1,
    dilation: Ints = 1,
    padding: Ints = 0,
    groups: int = 1,
    bias: Operand | None = None,
    input_layout: ConvInputLayout | str = ConvInputLayout.NHWC,
    filter_layout: FilterLayout | str = FilterLayout.RSCF,
) -> Array:
    """Cross-correlates a batch of sequences with a filter: `conv2d` without the height axis.

    Args:
        x: `[batch, length, in]`, or with NCHW `[batch, in, length]`.
        filter: `[kernel, in / groups, out]`, or with FCRS PyTorch's `[out, in / groups, kernel]`.
        padding: Zeros around the sequence: an int or (left, right). With
            `(dilation * (kernel - 1), 0)` the convolution is causal.

    Example:
        >>> x = jnp.array([1.0, 2.0, 4.0]).reshape(1, 3, 1)
        >>> F.conv1d(x, jnp.ones((2, 1, 1)), padding=(1, 0)).ravel().tolist()
        [1.0, 3.0, 6.0]
    """
    plan = make_plan(1, stride, dilation, padding, groups, input_layout, filter_layout)
    return apply_plan(plan, x, filter, bias)


@op_with(rule=partial(_convolution_rule, 2), axes=Mixes(None, 0, exact="filter"), rowwise=True)
def conv2d(
    x: Operand,
    filter: Operand,
    stride: Ints = (1, 1),
    dilation: Ints = (1, 1),
    padding: Ints = (0, 0, 0, 0),
    groups: int = 1,
    bias: Operand | None = None,
    input_layout: ConvInputLayout | str = ConvInputLayout.NHWC,
    filter_layout: FilterLayout | str = FilterLayout.RSCF,
) -> Array:
    """Cross-correlates a batch of images with a filter, which is not flipped.

    The filter spans `dilation * (kernel - 1) + 1` pixels, so that an axis of the result has
    `(size + before + after - span) // stride + 1`.

    Args:
        x: `[batch, height, width, in]`.
        filter: `[height, width, in / groups, out]`.
        stride: The step from one window to the next: an int or (height, width).
        dilation: The step between a window's pixels, likewise.
        padding: Zeros around the image: an int or (top, bottom, left, right).
        groups: Splits the input and output channels into this many consecutive blocks, and
            connects each block only to its counterpart.
        bias: `[out]`, added to every pixel.
        input_layout: NCHW puts the channels of `x` and of the result on axis 1.
        filter_layout: The filter's axes: R height, S width, C in, F out. FCRS is PyTorch's.

    Example:
        >>> image = jnp.arange(6.0).reshape(1, 2, 3, 1)
        >>> F.conv2d(image, jnp.ones((2, 2, 1, 1))).tolist()
        [[[[8.0], [12.0]]]]
    """
    plan = make_plan(2, stride, dilation, padding, groups, input_layout, filter_layout)
    return apply_plan(plan, x, filter, bias)


@op_with(rule=partial(_convolution_rule, 3), axes=Mixes(None, 0, exact="filter"), rowwise=True)
def conv3d(
    x: Operand,
    filter: Operand,
    stride: Ints = (1, 1, 1),
    dilation: Ints = (1, 1, 1),
    padding: Ints = (0, 0, 0, 0, 0, 0),
    groups: int = 1,
    bias: Operand | None = None,
    input_layout: ConvInputLayout | str = ConvInputLayout.NHWC,
    filter_layout: FilterLayout | str = FilterLayout.QRSCF,
) -> Array:
    """Cross-correlates a batch of volumes with a filter: `conv2d` with a depth axis.

    Args:
        x: `[batch, depth, height, width, in]`.
        filter: `[depth, height, width, in / groups, out]`, or with FCQRS in PyTorch's order.
        padding: Zeros around the volume: an int or (front, back, top, bottom, left, right).

    Example:
        >>> F.conv3d(jnp.ones((1, 4, 4, 4, 3)), jnp.ones((2, 2, 2, 3, 8)), stride=2).shape
        (1, 2, 2, 2, 8)
    """
    plan = make_plan(3, stride, dilation, padding, groups, input_layout, filter_layout)
    return apply_plan(plan, x, filter, bias)


@op_with(rule=partial(_transposed_rule, 1), axes=Mixes(None, 0, exact="filter"), rowwise=True)
def conv1d_transpose(
    x: Operand,
    filter: Operand,
    stride: Ints = 1,
    dilation: Ints = 1,
    padding: Ints = 0,
    output_paddings: Ints = 0,
    bias: Operand | None = None,
    input_layout: ConvInputLayout | str = ConvInputLayout.NHWC,
    filter_layout: FilterLayout | str = FilterLayout.RSCF,
) -> Array:
    """Spreads each element over a window: `conv2d_transpose` without the height axis.

    Args:
        x: `[batch, length, in]`, or with NCHW `[batch, in, length]`.
        filter: `[kernel, out, in]`, or with FCRS or CFRS PyTorch's `[in, out, kernel]`.
        padding: Elements to crop from the result: an int or (left, right).
        output_paddings: Elements to put back or add on the right, fewer than the stride.

    Example:
        >>> x = jnp.array([1.0, 10.0]).reshape(1, 2, 1)
        >>> F.conv1d_transpose(x, jnp.ones((3, 1, 1)), stride=2).ravel().tolist()
        [1.0, 1.0, 11.0, 10.0, 10.0]
    """
    plan = make_plan(1, stride, dilation, padding, 1, input_layout, filter_layout, output_paddings)
    return apply_plan(plan, x, filter, bias)


@op_with(rule=partial(_transposed_rule, 2), axes=Mixes(None, 0, exact="filter"), rowwise=True)
def conv2d_transpose(
    x: Operand,
    filter: Operand,
    stride: Ints = (1, 1),
    dilation: Ints = (1, 1),
    padding: Ints = (0, 0, 0, 0),
    output_paddings: Ints = (0, 0),
    bias: Operand | None = None,
    input_layout: ConvInputLayout | str = ConvInputLayout.NHWC,
    filter_layout: FilterLayout | str = FilterLayout.RSCF,
) -> Array:
    """Spreads each pixel over a window: the gradient of `conv2d` with the same filter.

    An axis of the result has `(size - 1) * stride + span - before - after + output_padding`
    pixels, where the filter spans `dilation * (kernel - 1) + 1`.

    Args:
        x: `[batch, height, width, in]`.
        filter: `[height, width, out, in]`.
        padding: Pixels to crop from the result: an int or (top, bottom, left, right).
        output_paddings: Pixels to put back or add at the bottom and right, fewer than the stride.
        bias: `[out]`, added to every pixel.
        input_layout: NCHW puts the channels of `x` and of the result on axis 1.
        filter_layout: FCRS and CFRS both mean PyTorch's `[in, out, height, width]`.

    Example:
        >>> row = jnp.array([1.0, 10.0]).reshape(1, 1, 2, 1)
        >>> F.conv2d_transpose(row, jnp.ones((1, 3, 1, 1)), stride=2).ravel().tolist()
        [1.0, 1.0, 11.0, 10.0, 10.0]
    """
    plan = make_plan(2, stride, dilation, padding, 1, input_layout, filter_layout, output_paddings)
    return apply_plan(plan, x, filter, bias)


def _result_type(plan: ConvPlan, x: Spec, filter: Spec, bias: Spec | None) -> Spec:
    check_operands(plan, x, filter, bias)
    dtype = common_dtype(x, filter, *([] if bias is None else [bias]))
    return Spec(plan.result_shape(x, filter), dtype)


def apply_plan(plan: ConvPlan, x: Array, filter: Array, bias: Array | None) -> Array:
    check_operands(plan, x, filter, bias)
    image = plan.image(Spec(true_shape(x), x.dtype))
    x, filter, *biases = promote(x, filter, *([] if bias is None else [bias]))
    windows = plan.windows(filter)
    x, filter = jnp.moveaxis(x, plan.channel_axis, -1), filter.transpose(plan.filter_axes)
    if plan.rank == 1:  # as images of one row, sequences get the same lowerings
        x, filter, windows = x[:, None], filter[None], [SlidingWindow(1), *windows]
        image = (1, *image)
    if plan.transposed and is_inexact(x.dtype) and any(map(_tail_reaches_data, image, windows)):
        # The zeros in the tail add nothing, unless a tap makes NaN of them.
        result = lax.cond(
            jnp.isfinite(filter).all(),
            lambda: _convolve_transposed(x, filter, windows),
            lambda: _spread_true_pixels(x, filter, windows, image),
        )
    elif plan.transposed:
        result = _convolve_transposed(x, filter, windows)
    else:
        result = _convolve(x, filter, windows, plan.groups)
    if plan.rank == 1:
        result = result.squeeze(1)
    if biases:
        result += jnp.broadcast_to(biases[0].astype(result.dtype), result.shape)
    return jnp.moveaxis(result.astype(x.dtype), -1, plan.channel_axis)


@taps.depthwise_by_gathers
@taps.depthwise_by_taps
@taps.pointwise_by_product
@taps.dense_by_patches
def _convolve(x: Array, filter: Array, windows: _Windows, groups: int) -> Array:
    return _correlate(x, filter, windows, groups, [1] * len(windows))


def _correlate(
    x: Array, filter: Array, windows: _Windows, groups: int, spacing: list[int]
) -> Array:
    """Cross-correlates `x`, its pixels set `spacing` apart, with `filter`.

    `x` is `[batch, *image, channels]`, `filter` is `[*kernel, C, F]`, and they have one dtype.
    16-bit floats give float32, so that on a CPU the caller rounds once, after the bias.
    """
    if not is_inexact(x.dtype):
        return _correlate_integers(x, filter, windows, groups, spacing)
    image = "QRS"[-len(windows) :]
    correlate = partial(
        lax.conv_general_dilated,
        window_strides=[window.stride for window in windows],
        padding=[(window.before, window.after) for window in windows],
        lhs_dilation=spacing,
        rhs_dilation=[window.dilation for window in windows],
        dimension_numbers=(f"N{image}C", f"{image}IO", f"N{image}C"),
        feature_group_count=groups,
    )
    return tensor_cores.widened(correlate, x, filter)


@rereading
@transposed_conv.by_channels
@transposed_conv.by_phases
def _convolve_transposed(x: Array, filter: Array, windows: _Windows) -> Array:
    """Spreads each pixel of `x` over a window, from F channels to C.

    The windows' padding crops the result, and extends it where negative.
    """
    full = [
        SlidingWindow(w.size, 1, w.dilation, w.span - 1 - w.before, w.span - 1 - w.after)
        for w in windows
    ]
    mirrored = lax.rev(filter, range(len(windows))).swapaxes(-1, -2)
    return _correlate(x, mirrored, full, 1, [window.stride for window in windows])


def _tail_reaches_data(length: Length, window: SlidingWindow) -> bool:
    """Whether the window of the first pixel past the true ones overlaps the true result."""
    return is_padded(length) and window.span - window.after > window.stride


def _spread_true_pixels(
    x: Array, filter: Array, windows: _Windows, image: Sequence[Length]
) -> Array:
    """A slow `_convolve_transposed`, which drops the tails after it has multiplied by the taps."""
    wide = map(at_least_float32, (x, filter))
    terms = jnp.einsum("nhwf,rscf->nhrwsc", *wide, precision=precision())
    terms = with_tail(terms, 0, shape=(1, image[0], 1, image[1], 1, 1))
    for axis, window in enumerate(windows, 1):
        uncropped = window._replace(before=0, after=0)
        terms = add_windows(terms, axis, uncropped, window.extent(x.shape[axis]))
        terms = pad_axis(terms, axis, window._replace(before=-window.before, after=-window.after))
    return terms


def _correlate_integers(
    x: Array, filter: Array, windows: _Windows, groups: int, spacing: list[int]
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
