"""`argmax` and `argmin` by blocks: XLA's own looks at one element at a time."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from maxjax.ops._tuned._lowering import lowering
from maxjax.ops._tuned._ranks import BLOCK, block_maxima, candidates, has_ranks, ranks


def _suits(x: Array, find: Callable[..., Array], axis: int, dtype: Any) -> bool:
    is_long = x.shape[axis] >= 4 * BLOCK and x.size >= 2**14
    return has_ranks(x.dtype) and axis == x.ndim - 1 and is_long


@lowering(_suits)
def by_blocks(x: Array, find: Callable[..., Array], axis: int, dtype: Any) -> Array:
    """Returns `find(x, axis, dtype)`, where `find` is `lax.argmax` or `lax.argmin`."""
    rows, largest = lax.stop_gradient(x).reshape(-1, x.shape[-1]), find is lax.argmax
    block = lax.argmax(block_maxima(rows, largest, nan_wins=True), 1, dtype)
    values, indices = candidates(rows, block[:, None])
    best = lax.argmax(ranks(values, largest, nan_wins=True), 1, dtype)[:, None]
    return jnp.take_along_axis(indices, best, 1, mode="promise_in_bounds").reshape(x.shape[:-1])
