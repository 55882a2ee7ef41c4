"""A sliding window as shifted slices, which XLA fuses into one vectorized loop."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.dtypes import at_least_float32, is_float
from maxjax._kit.fences import apart
from maxjax.ops._shared.nans import guard_nan
from maxjax.ops._shared.sliding import SlidingWindow
from maxjax.ops._tuned._lowering import lowering
from maxjax.ops._tuned.vector_product import matmul

_Windows = Sequence[SlidingWindow]
_MOST_TAPS = 49  # compile time grows with each


def _are_few(windows: _Windows) -> bool:
    return math.prod(window.size for window in windows) <= _MOST_TAPS


def _taps(x: Array, windows: _Windows, fill: float) -> list[Array]:
    """Returns, for each place in the window in row-major order, what all windows have there.

    `x` is `[batch, *image, channels]`.
    """
    windows = [SlidingWindow(1), *windows, SlidingWindow(1)]
    lengths = [(w.count(size) - 1) * w.stride + 1 for w, size in zip(windows, x.shape, strict=True)]
    padded = lax.pad(x, jnp.asarray(fill, x.dtype), [(w.before, w.after, 0) for w in windows])
    strides = [window.stride for window in windows]
    return [
        lax.slice(padded, start, [a + n for a, n in zip(start, lengths, strict=True)], strides)
        for start in _offsets(windows)
    ]


def _gathered_taps(x: Array, windows: _Windows, fill: float) -> list[Array]:
    """As `_taps`, with no padded copy of `x`: each pixel is fetched by its number."""
    batch, *image, channels = x.shape
    shape = batch, *(w.count(size) for w, size in zip(windows, image, strict=True))
    sample, *places = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(len(shape)))
    pixels, found = x.reshape(-1, channels), []
    for start in _offsets(windows):
        number, is_inside = sample, jnp.bool_(True)
        for w, size, place, offset in zip(windows, image, places, start, strict=True):
            position = place * w.stride + (offset - w.before)
            number = number * size + position
            is_inside &= (position >= 0) & (position < size)
        number = jnp.clip(number, 0, len(pixels) - 1)  # checkify reports what a gather clips
        tap = pixels.at[number].get(mode="promise_in_bounds", wrap_negative_indices=False)
        found.append(jnp.where(is_inside[..., None], tap, jnp.asarray(fill, x.dtype)))
    return found


def _offsets(windows: _Windows) -> Iterator[tuple[int, ...]]:
    return itertools.product(*(range(0, w.span, w.dilation) for w in windows))


def _is_depthwise(x: Array, filter: Array, windows: _Windows, groups: int) -> bool:
    return is_float(x.dtype) and 1 < groups == x.shape[-1] and _are_few(windows)


@lowering(_is_depthwise)
def depthwise_by_taps(x: Array, filter: Array, windows: _Windows, groups: int) -> Array:
    """A weighted sum of shifted images, where XLA runs a convolution for each channel."""
    return _weighted_sum(_taps, x, filter, windows, groups)


def _suits_gathers(x: Array, filter: Array, windows: _Windows, groups: int) -> bool:
    # Numbering a pixel for each tap has to cost less than padding it once.
    is_cheap = x.dtype == jnp.float32 and groups >= 32 and math.prod(w.size for w in windows) <= 9
    is_copied = 2**17 <= x.size < 2**31 and any(w.before or w.after for w in windows)
    pays = is_cheap and is_copied and filter.shape[-1] == groups
    return pays and _is_depthwise(x, filter, windows, groups)


@lowering(_suits_gathers, plain_derivative=True)
def depthwise_by_gathers(x: Array, filter: Array, windows: _Windows, groups: int) -> Array:
    convolve = functools.partial(_weighted_sum, _gathered_taps, windows=windows, groups=groups)
    return apart(convolve, x, filter)  # or XLA would compute `x` itself again for each tap


def _weighted_sum(
    taps_of: Callable[..., list[Array]], x: Array, filter: Array, windows: _Windows, groups: int
) -> Array:
    x, outputs = at_least_float32(x), filter.shape[-1]
    if outputs > groups:
        x = jnp.repeat(x, outputs // groups, -1)
    weights = jnp.unstack(at_least_float32(filter).reshape(-1, outputs))
    products = (
        tap * jnp.broadcast_to(weight, tap.shape)
        for tap, weight in zip(taps_of(x, windows, 0), weights, strict=True)
    )
    return functools.reduce(jnp.add, products)


def _is_pointwise(x: Array, filter: Array, windows: _Windows, groups: int) -> bool:
    return is_float(x.dtype) and groups == 1 and all(w.size == 1 for w in windows)


@lowering(_is_pointwise)
def pointwise_by_product(x: Array, filter: Array, windows: _Windows, groups: int) -> Array:
    """A window of one pixel makes a matrix product, which XLA tiles better."""
    (pixels,) = _taps(at_least_float32(x), windows, 0)
    return matmul(pixels, at_least_float32(filter).reshape(filter.shape[-2:]))


def _is_mostly_filter(x: Array, filter: Array, windows: _Windows, groups: int) -> bool:
    places = (w.count(size) for w, size in zip(windows, x.shape[1:-1], strict=True))
    is_dense = is_float(x.dtype) and groups == 1 and _are_few(windows)
    return is_dense and filter.size >= 2**20 and 0 < len(x) * math.prod(places) <= filter.shape[-1]


@lowering(_is_mostly_filter, plain_derivative=True)
def dense_by_patches(x: Array, filter: Array, windows: _Windows, groups: int) -> Array:
    """Copies each window's pixels into a row, which costs less than XLA's copy of the filter."""
    patches = jnp.concatenate(_taps(at_least_float32(x), windows, 0), -1)
    return matmul(patches, at_least_float32(filter).reshape(-1, filter.shape[-1]))


@lowering(lambda x, identity, combine, windows: _are_few(windows) and x.size >= 2**12)
def pool_by_taps(
    x: Array, identity: float, combine: Callable[..., Array], windows: _Windows
) -> Array:
    """Pools by combining shifted images, since XLA's `reduce_window` is not vectorized."""
    pooled = functools.reduce(combine, _taps(x, windows, identity))
    return guard_nan(pooled) if combine is lax.max else pooled
