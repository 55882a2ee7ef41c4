"""`gather` past the first axis as a batch of gathers: XLA's own transposes its result."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from maxjax.ops._tuned._lowering import lowering


def _suits(x: Array, indices: Array, axis: int) -> bool:
    is_large = x.size // x.shape[axis] * indices.size >= 2**17
    return is_large and indices.size > 1 and math.prod(x.shape[:axis]) > 1


@lowering(_suits, plain_derivative=True)
def by_batches(x: Array, indices: Array, axis: int) -> Array:
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    batches = x.reshape(-1, *x.shape[axis:])
    repeated = jnp.broadcast_to(indices, (len(batches), *indices.shape))
    picked = jax.vmap(functools.partial(jnp.take, axis=0, mode="fill"))(batches, repeated)
    return picked.reshape(*before, *indices.shape, *after)
