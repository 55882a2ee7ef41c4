"""Looks for rows of equal values only if there may be one: the search costs as much as a mean."""

import jax.numpy as jnp
from jax import Array, lax

from maxjax.ops._tuned._lowering import lowering

# Hundreds of times the relative error of a sum along the last axis.
_NEAR = 2**-14


@lowering(lambda x, mean, axes: axes == (x.ndim - 1,) and x.size >= 2**12)
def by_suspicion(x: Array, mean: Array, axes: tuple[int, ...]) -> Array:
    first = x[..., :1]
    is_suspect = (mean != first) & (jnp.abs(mean - first) <= _NEAR * jnp.abs(first))

    def search() -> Array:
        first = x[..., :1]
        return jnp.where((x == first).all(-1, keepdims=True), first, mean)

    return lax.cond(is_suspect.any(), search, lambda: mean)
