"""Loops that cover an axis in parts of one width. The last part overlaps its neighbour."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.shapes import is_static
from maxjax.ops._shared.sharding import splits


def can_step_over(*arrays: Array) -> bool:
    """Whether the arrays have elements, static sizes, and no axis that is explicitly sharded."""
    return all(is_static(x.size) and x.size > 0 and not any(splits(x)) for x in arrays)


def even_width(size: int, widest: int) -> int:
    """Returns a multiple of 16 that covers `size` in as few parts as `widest`, or else `size`."""
    count = -(-size // widest)
    return min(-(-size // (16 * count)) * 16, size)


def start_of(number: Array, width: int, size: int) -> Array:
    return jnp.minimum(number * width, size - width)


def in_parts(part: Callable[[Array], Array], width: int, size: int) -> Array:
    """Joins `part(start)`, each `width` long, along axis 1. A gradient computes each again."""
    first = jnp.int32(0)
    if width == size:
        return part(first)
    part = jax.checkpoint(part)

    def step(result: Array, number: Array) -> tuple[Array, None]:
        start = start_of(number, width, size)
        return lax.dynamic_update_slice_in_dim(result, part(start), start, 1), None

    like = part(first)  # for its type alone, which under `shard_map` says how it varies
    empty = jnp.zeros_like(like, shape=(len(like), size, *like.shape[2:]))
    return lax.scan(step, empty, jnp.arange(-(-size // width), dtype=first.dtype))[0]
