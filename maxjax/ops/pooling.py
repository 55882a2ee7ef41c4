"""The maximum and the mean of each window of a sequence or an image."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._dispatch.define import op_with
from maxjax._kit.dtypes import as_float, at_least_float32, check_real, is_float, is_integer
from maxjax._kit.op import Spec
from maxjax._kit.padding import is_padded, lowest, true_shape, true_size
from maxjax._kit.roles import Ints, Operand, Sizes
from maxjax._kit.shapes import at_most, check_rank, is_static, show
from maxjax._kit.traits import Mixes, Sized
from maxjax._types.arrays import Shaped
from maxjax.errors import ShapeError
from maxjax.ops._shared.nans import may_lose_nan, restore_nan
from maxjax.ops._shared.reducing import divide, integer_mean
from maxjax.ops._shared.sharding import partitioned, without
from maxjax.ops._shared.sliding import SlidingWindow, overhang, pad_axis, per_axis, take_windows
from maxjax.ops._tuned._lowering import lowering
from maxjax.ops._tuned.taps import pool_by_taps

_Windows = tuple[SlidingWindow, ...]


def pool_windows(
    rank: int,
    input: Shaped,
    kernel_size: Ints,
    stride: Ints,
    dilation: Ints,
    padding: Ints,
    ceil_mode: bool,
) -> _Windows:
    check_rank(rank + 2, input=input)
    image = input.shape[1:-1]
    windows = given = SlidingWindow.along(rank, kernel_size, stride, dilation, padding)
    if ceil_mode:  # ceil(a / b) is (a + b - 1) // b
        windows = [w._replace(after=w.after + w.stride - 1) for w in given]
    if overhang("input", image, windows):
        layout, order = "NHWC" if rank == 2 else "NWC", [0, *range(2, rank + 2), 1]
        raise ShapeError(
            f"{overhang('input', image, given)}\n"
            f"input is read as {layout}. If it is channels-first, pass F.permute(input, {order})."
        )
    return tuple(windows)


def pooled_type(input: Spec, windows: _Windows, dtype: np.dtype) -> Spec:
    batch, *image, channels = input.shape
    counts = (window.count(length) for window, length in zip(windows, image, strict=True))
    return Spec((batch, *counts, channels), dtype)


def _max_pool_rule(rank: int, input: Spec, *geometry: Any) -> Spec:
    check_real(input=input)
    return pooled_type(input, pool_windows(rank, input, *geometry), input.dtype)


@op_with(
    rule=functools.partial(_max_pool_rule, 1),
    axes=Mixes((1,), lowest, exact="kernel_size"),
    rowwise=True,
)
def max_pool1d(
    input: Operand,
    kernel_size: Sizes,
    stride: Ints = 1,
    dilation: Ints = 1,
    padding: Ints = 0,
    ceil_mode: bool = False,
) -> Array:
    """Returns the maximum of each window of `[batch, length, channels]` sequences.

    This is `max_pool2d` without the height axis. The default stride is 1, not the kernel's size.

    Example:
        >>> F.max_pool1d(jnp.array([1, 5, 2, 0]).reshape(1, 4, 1), 2, stride=2).tolist()
        [[[5], [2]]]
    """
    check_real(input=input)
    (window,) = pool_windows(1, input, kernel_size, stride, dilation, padding, ceil_mode)
    return _maxima(input[:, None], (SlidingWindow(1), window)).squeeze(1)


@op_with(
    rule=functools.partial(_max_pool_rule, 2),
    axes=Mixes((1, 2), lowest, exact="kernel_size"),
    rowwise=True,
)
def max_pool2d(
    input: Operand,
    kernel_size: Sizes,
    stride: Ints = 1,
    dilation: Ints = 1,
    padding: Ints = 0,
    ceil_mode: bool = False,
) -> Array:
    """Returns the maximum of each window of `[batch, height, width, channels]` images.

    Padding never wins, and NaN always does. A window that holds only padding gives the dtype's
    lowest value. Where maxima tie, the first gets the gradient.

    Args:
        kernel_size: An int or (height, width), as are the next three.
        stride: The step from one window to the next. The default is 1, not the kernel's size.
        dilation: The step between a window's pixels.
        padding: Pixels added on both sides.
        ceil_mode: Keep a last window that overhangs the padded image.

    Example:
        >>> image = jnp.array([[1, 5, 2, 0], [3, 4, 8, 6]]).reshape(1, 2, 4, 1)
        >>> F.max_pool2d(image, (2, 2), stride=2).tolist()
        [[[[5], [8]]]]
    """
    check_real(input=input)
    return _maxima(input, pool_windows(2, input, kernel_size, stride, dilation, padding, ceil_mode))


def _maxima(input: Array, windows: _Windows) -> Array:
    if is_float(input.dtype):
        kept, wide = without(input, [1, 2]), at_least_float32(input)
        return partitioned(kept, _float_maxima, wide, windows).astype(input.dtype)
    least = False if input.dtype == jnp.bool_ else jnp.iinfo(input.dtype).min
    return _reduce(input, least, lax.max, windows)


def _mean_dtype(input: Shaped) -> np.dtype:
    return np.dtype(np.float32) if input.dtype == jnp.bool_ else input.dtype


def _avg_pool_rule(rank: int, input: Spec, *options: Any) -> Spec:
    *geometry, _count_boundary = options
    return pooled_type(input, pool_windows(rank, input, *geometry), _mean_dtype(input))


@op_with(
    rule=functools.partial(_avg_pool_rule, 1),
    axes=Mixes((1,), 0, exact="kernel_size"),
    rowwise=True,
)
def avg_pool1d(
    input: Operand,
    kernel_size: Sizes,
    stride: Ints = 1,
    dilation: Ints = 1,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_boundary: bool = True,
) -> Array:
    """Returns the mean of each window of `[batch, length, channels]` sequences.

    This is `avg_pool2d` without the height axis. The default stride is 1, not the kernel's size.

    Example:
        >>> F.avg_pool1d(jnp.array([1.0, 5.0, 2.0, 0.0]).reshape(1, 4, 1), 2, stride=2).tolist()
        [[[3.0], [1.0]]]
    """
    (window,) = pool_windows(1, input, kernel_size, stride, dilation, padding, ceil_mode)
    image = 1, true_shape(input)[1]
    return _means(input[:, None], image, (SlidingWindow(1), window), count_boundary).squeeze(1)


@op_with(
    rule=functools.partial(_avg_pool_rule, 2),
    axes=Mixes((1, 2), 0, exact="kernel_size"),
    rowwise=True,
)
def avg_pool2d(
    input: Operand,
    kernel_size: Sizes,
    stride: Ints = 1,
    dilation: Ints = 1,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_boundary: bool = True,
) -> Array:
    """Returns the mean of each window of `[batch, height, width, channels]` images.

    The windows are those of `max_pool2d`. As in `mean`, integers are rounded toward zero and
    bools give float32. A window that holds only padding gives 0.

    Args:
        count_boundary: Count padding, and the overhang of `ceil_mode`, as zeros. If false, only
            the image's own pixels are averaged.

    Example:
        >>> image = jnp.array([[1.0, 5.0, 2.0], [3.0, 7.0, 8.0]]).reshape(1, 2, 3, 1)
        >>> F.avg_pool2d(image, (2, 2), stride=2, ceil_mode=True).tolist()
        [[[[4.0], [2.5]]]]
    """
    windows = pool_windows(2, input, kernel_size, stride, dilation, padding, ceil_mode)
    return _means(input, true_shape(input)[1:3], windows, count_boundary)


def _means(input: Array, image: tuple[int, ...], windows: _Windows, count_boundary: bool) -> Array:
    rows, columns = windows
    if count_boundary:
        counts = jnp.asarray(rows.size * columns.size)
    else:
        seen = jnp.outer(_pixels_seen(rows, image[0]), _pixels_seen(columns, image[1]))
        counts = jnp.maximum(seen, 1)[None, :, :, None]
    if is_integer(input.dtype):
        # Padded first, since `integer_mean` takes its operand's size as a bound on the counts.
        padded = pad_axis(pad_axis(input, 1, rows), 2, columns)
        inner = tuple(window._replace(before=0, after=0) for window in windows)
        return integer_mean(padded, lambda x: _reduce(x, 0, lax.add, inner), counts)
    x = as_float(input)
    totals = _reduce(at_least_float32(x), 0, lax.add, windows)
    return divide(totals, counts).astype(x.dtype)


def _pixels_seen(window: SlidingWindow, length: int) -> Array:
    """Counts the elements of each window that are not padding."""
    positions = window.positions(window.count(length)) - window.before
    return ((positions >= 0) & (positions < true_size(length))).sum(axis=1)


def _adaptive_rule(input: Shaped, output_size: Ints) -> Spec:
    check_rank(4, input=input)
    batch, height, width, channels = input.shape
    if not (at_most(1, height) and at_most(1, width)):
        raise ShapeError(f"input's images must not be empty, got shape {show(input.shape)}.")
    return Spec((batch, *per_axis("output_size", output_size, 2), channels), _mean_dtype(input))


@op_with(rule=_adaptive_rule, axes=Sized(exact="output_size"), rowwise=True)
def adaptive_avg_pool2d(input: Operand, output_size: Sizes) -> Array:
    """Averages `[batch, height, width, channels]` images of any size to a given one.

    Of `n` pixels along an axis, result `i` of `m` takes those from `floor(i * n / m)` up to
    `ceil((i + 1) * n / m)`, as in PyTorch. Dtypes are those of `avg_pool2d`.

    Args:
        output_size: An int or (height, width). 1 gives the mean of each image.

    Example:
        >>> image = jnp.array([[1.0, 5.0, 2.0], [3.0, 7.0, 8.0]]).reshape(1, 2, 3, 1)
        >>> F.adaptive_avg_pool2d(image, (1, 2)).tolist()
        [[[[4.0], [5.5]]]]
    """
    result = _adaptive_rule(input, output_size)
    rows, columns = map(_Bins, true_shape(input)[1:3], cast(tuple[int, ...], result.shape[1:3]))
    counts = jnp.outer(rows.sizes(), columns.sizes())[None, :, :, None]

    def add_up(x: Array) -> Array:
        return columns.totals(rows.totals(x, 1), 2)

    if is_integer(input.dtype):
        return integer_mean(input, add_up, counts)
    return divide(add_up(at_least_float32(as_float(input))), counts).astype(result.dtype)


class _Bins(NamedTuple):
    """An axis of `length` pixels, covered by `number` windows that overlap where they must."""

    length: int
    number: int

    def starts(self) -> Array:
        return jnp.arange(self.number) * true_size(self.length) // self.number

    def sizes(self) -> Array:
        ends = -(-(jnp.arange(self.number) + 1) * true_size(self.length) // self.number)
        return ends - self.starts()

    def totals(self, x: Array, axis: int) -> Array:
        bucket = x.shape[axis]
        if not is_padded(self.length) and bucket % self.number == 0:
            shape = *x.shape[:axis], self.number, bucket // self.number, *x.shape[axis + 1 :]
            return partitioned(without(x, [axis]), lambda x: x.reshape(shape).sum(axis + 1), x)
        offsets = jnp.arange(bucket // self.number + 2)[None]
        windows = jnp.take(x, self.starts()[:, None] + offsets, axis, mode="clip")
        is_inside = offsets < self.sizes()[:, None]
        others = [other for other in range(windows.ndim) if other not in (axis, axis + 1)]
        return jnp.where(jnp.expand_dims(is_inside, others), windows, 0).sum(axis + 1)


def _loses_nan(x: Array, identity: float, combine: Callable[..., Array], windows: _Windows) -> bool:
    """Whether XLA's maximum over these windows may miss a NaN.

    XLA runs windows that share no pixel as a reduction, whose maximum may pass over NaN.
    """
    counts = (window.count(length) for window, length in zip(windows, x.shape[1:3], strict=True))
    may_be_disjoint = (
        not is_static(count + window.size) or count == 1 or window.stride >= window.size
        for window, count in zip(windows, counts, strict=True)
    )
    return combine is lax.max and may_lose_nan(x) and all(may_be_disjoint)


@lowering(_loses_nan, any_arrays=True)
def _keeping_nan(
    x: Array, identity: float, combine: Callable[..., Array], windows: _Windows
) -> Array:
    maxima = _reduce_window(x, identity, combine, windows)
    return restore_nan(maxima, x, lambda x: _reduce_window(x, 0, lax.add, windows))


def _reduce_window(
    x: Array, identity: float, combine: Callable[..., Array], windows: _Windows
) -> Array:
    sizes, strides, dilations, before, after = zip(
        SlidingWindow(1), *windows, SlidingWindow(1), strict=True
    )
    start, padding = np.array(identity, x.dtype), list(zip(before, after, strict=True))
    return lax.reduce_window(x, start, combine, sizes, strides, padding, window_dilation=dilations)


_reduce = pool_by_taps(_keeping_nan(_reduce_window))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _float_maxima(x: Array, windows: _Windows) -> Array:
    return _reduce(x, -np.inf, lax.max, windows)


@_float_maxima.defjvp
def _float_maxima_jvp(
    windows: _Windows, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    # JAX's own rule cannot be transposed under dilation. Choosing along the width and then the
    # height finds the first maximum in row-major order.
    (x,), (tangent,) = primals, tangents
    for axis in (2, 1):
        window = windows[axis - 1]
        x, tangent = pad_axis(x, axis, window, -np.inf), pad_axis(tangent, axis, window)
        offsets = take_windows(x, axis, window).argmax(axis + 1)
        starts = lax.broadcasted_iota(offsets.dtype, offsets.shape, axis) * window.stride
        winners = starts + offsets * window.dilation
        x, tangent = (jnp.take_along_axis(a, winners, axis, mode="clip") for a in (x, tangent))
    return x, tangent
