"""A convolution with a window of one pixel as a matrix product, which XLA tiles better."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from maxjax._kit.dtypes import at_least_float32, is_float
from maxjax.ops._shared.sliding import SlidingWindow
from maxjax.ops._tuned._lowering import lowering
from maxjax.ops._tuned._taps import taps
from maxjax.ops._tuned.vector_product import matmul


def _suits(
    x: Array, filter: Array, windows: Sequence[SlidingWindow], groups: int, spacing: Any = None
) -> bool:
    return not spacing and is_float(x.dtype) and groups == 1 and all(w.size == 1 for w in windows)


@lowering(_suits)
def by_product(x: Array, filter: Array, windows: Sequence[SlidingWindow], groups: int) -> Array:
    (pixels,) = taps(at_least_float32(x), windows, 0)
    matrix = at_least_float32(filter).reshape(filter.shape[-2:])
    return matmul(pixels, matrix)
