"""Keeps XLA from fusing a computation with its neighbours."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

_T = TypeVar("_T")


def apart(function: Callable[..., _T], *arrays: object) -> _T:
    """Calls a function in a branch that is always taken, so that XLA fuses nothing into it.

    A loop with a reshape in it is not vectorized, and JAX 0.10 fuses across a mere barrier.
    """
    types = jax.eval_shape(function, *arrays)

    def zeros(*arrays: object) -> _T:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), types)

    is_taken = lax.optimization_barrier(jnp.bool_(True))
    return lax.cond(is_taken, function, zeros, *arrays)
