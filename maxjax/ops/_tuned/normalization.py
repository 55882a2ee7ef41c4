"""Centring and standardizing along the last axis."""

import jax.numpy as jnp
from jax import Array, lax

from maxjax.ops._tuned._lowering import lowering

# Hundreds of times the relative error of a sum along the last axis.
_NEAR = 2**-14


@lowering(lambda x, mean, axes: axes == (x.ndim - 1,) and x.size >= 2**12)
def by_suspicion(x: Array, mean: Array, axes: tuple[int, ...]) -> Array:
    """Looks for rows of equal values only if there may be one: that costs as much as a mean."""
    first = x[..., :1]
    is_suspect = (mean != first) & (jnp.abs(mean - first) <= _NEAR * jnp.abs(first))

    def search() -> Array:
        first = x[..., :1]
        return jnp.where((x == first).all(-1, keepdims=True), first, mean)

    return lax.cond(is_suspect.any(), search, lambda: mean)


@lowering(lambda x, mean, epsilon: x.size >= 2**20, plain_derivative=True)
def by_statistics(x: Array, mean: Array, epsilon: float) -> Array:
    """Standardizes with no large temporary: fresh memory costs more than the arithmetic."""
    scale = lax.rsqrt(jnp.mean(jnp.square(x - mean), -1, keepdims=True) + epsilon)
    # XLA now subtracts the mean again, so the first difference can borrow the result's memory.
    mean, scale = lax.optimization_barrier((mean, scale))
    return (x - mean) * scale
