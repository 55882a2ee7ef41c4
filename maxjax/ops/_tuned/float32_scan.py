"""Running sums and products for a GPU, where float64 is slow, and XLA's scan is a tree."""

from collections.abc import Callable

from jax import Array

from maxjax.ops._shared.reducing import to_accumulate
from maxjax.ops._tuned._lowering import lowering


def _suits(x: Array, *options: object) -> bool:
    return x.dtype == "float32" and to_accumulate(x).dtype != x.dtype


@lowering(_suits, platform="cuda", any_arrays=True)
def in_float32(x: Array, accumulate: Callable[..., Array], axis: int, reverse: bool) -> Array:
    return accumulate(x, axis, reverse=reverse)
