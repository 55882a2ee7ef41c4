"""Depthwise convolution as a weighted sum of shifted images: XLA runs one for each channel."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from maxjax.ops._dtypes import is_float, widened
from maxjax.ops._sliding import Window
from maxjax.ops._tuned._lowering import lowering
from maxjax.ops._tuned._taps import are_few, taps


def _suits(
    x: Array, filter: Array, windows: Sequence[Window], groups: int, spacing: Any = None
) -> bool:
    return not spacing and is_float(x.dtype) and 1 < groups == x.shape[-1] and are_few(windows)


@lowering(_suits)
def by_taps(x: Array, filter: Array, windows: Sequence[Window], groups: int) -> Array:
    outputs = filter.shape[-1]
    x = jnp.repeat(widened(x), outputs // groups, -1) if outputs > groups else widened(x)
    weights = jnp.unstack(widened(filter).reshape(-1, outputs))
    products = (
        tap * jnp.broadcast_to(weight, tap.shape)
        for tap, weight in zip(taps(x, windows, 0), weights, strict=True)
    )
    return functools.reduce(jnp.add, products)
