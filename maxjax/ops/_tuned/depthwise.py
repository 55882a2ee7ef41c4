"""Depthwise convolution as a weighted sum of shifted images: XLA runs one for each channel."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from maxjax._kit.dtypes import at_least_float32, is_float
from maxjax.ops._shared.sliding import SlidingWindow
from maxjax.ops._tuned._lowering import apart, lowering
from maxjax.ops._tuned._taps import are_few, gathered_taps, taps


def _suits(
    x: Array, filter: Array, windows: Sequence[SlidingWindow], groups: int, spacing: Any = None
) -> bool:
    return not spacing and is_float(x.dtype) and 1 < groups == x.shape[-1] and are_few(windows)


@lowering(_suits)
def by_taps(x: Array, filter: Array, windows: Sequence[SlidingWindow], groups: int) -> Array:
    return _weighted_sum(taps, x, filter, windows, groups)


def _suits_gathers(
    x: Array, filter: Array, windows: Sequence[SlidingWindow], groups: int, spacing: Any = None
) -> bool:
    # Numbering a pixel for each tap has to cost less than padding it once.
    is_cheap = x.dtype == jnp.float32 and groups >= 32 and math.prod(w.size for w in windows) <= 9
    is_copied = 2**17 <= x.size < 2**31 and any(w.before or w.after for w in windows)
    keeps_channels = filter.shape[-1] == groups
    return _suits(x, filter, windows, groups, spacing) and keeps_channels and is_cheap and is_copied


@lowering(_suits_gathers, plain_derivative=True)
def by_gathers(x: Array, filter: Array, windows: Sequence[SlidingWindow], groups: int) -> Array:
    convolve = functools.partial(_weighted_sum, gathered_taps, windows=windows, groups=groups)
    return apart(convolve, x, filter)  # or XLA would compute `x` itself again for each tap


def _weighted_sum(
    taps_of: Callable[..., list[Array]],
    x: Array,
    filter: Array,
    windows: Sequence[SlidingWindow],
    groups: int,
) -> Array:
    outputs = filter.shape[-1]
    x = (
        jnp.repeat(at_least_float32(x), outputs // groups, -1)
        if outputs > groups
        else at_least_float32(x)
    )
    weights = jnp.unstack(at_least_float32(filter).reshape(-1, outputs))
    products = (
        tap * jnp.broadcast_to(weight, tap.shape)
        for tap, weight in zip(taps_of(x, windows, 0), weights, strict=True)
    )
    return functools.reduce(jnp.add, products)
