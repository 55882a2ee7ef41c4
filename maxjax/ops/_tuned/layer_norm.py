"""Standardizing with no large temporary: fresh memory costs more than the arithmetic."""

import jax.numpy as jnp
from jax import Array, lax

from maxjax.ops._tuned._lowering import lowering


@lowering(lambda x, mean, epsilon: x.size >= 2**20, plain_derivative=True)
def by_statistics(x: Array, mean: Array, epsilon: float) -> Array:
    scale = lax.rsqrt(jnp.mean(jnp.square(x - mean), -1, keepdims=True) + epsilon)
    # XLA now subtracts the mean again, so the first difference can borrow the result's memory.
    mean, scale = lax.optimization_barrier((mean, scale))
    return (x - mean) * scale
