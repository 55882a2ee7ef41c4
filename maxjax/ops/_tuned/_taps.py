"""A sliding window as shifted slices, which XLA fuses into one vectorized loop."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from maxjax.ops._shared.sliding import SlidingWindow

_MOST_TAPS = 49  # compile time grows with each


def are_few(windows: Sequence[SlidingWindow]) -> bool:
    return math.prod(window.size for window in windows) <= _MOST_TAPS


def taps(x: Array, windows: Sequence[SlidingWindow], fill: Any) -> list[Array]:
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


def gathered_taps(x: Array, windows: Sequence[SlidingWindow], fill: Any) -> list[Array]:
    """As `taps`, with no padded copy of `x`: each pixel is fetched by its number."""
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


def _offsets(windows: Sequence[SlidingWindow]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*(range(0, w.span, w.dilation) for w in windows))
