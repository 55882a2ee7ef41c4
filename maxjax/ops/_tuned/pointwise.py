"""A convolution with a window of one pixel as a matrix product, which XLA tiles better."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from maxjax.ops._dtypes import is_float, precision, widened
from maxjax.ops._sliding import Window
from maxjax.ops._tuned._lowering import lowering
from maxjax.ops._tuned._taps import taps


def _suits(
    x: Array, filter: Array, windows: Sequence[Window], groups: int, spacing: Any = None
) -> bool:
    return not spacing and is_float(x.dtype) and groups == 1 and all(w.size == 1 for w in windows)


@lowering(_suits)
def by_product(x: Array, filter: Array, windows: Sequence[Window], groups: int) -> Array:
    (pixels,) = taps(widened(x), windows, 0)
    matrix = widened(filter).reshape(filter.shape[-2:])
    return jnp.matmul(pixels, matrix, precision=precision())
