"""Keeps NaN in maxima and minima, which JAX before 0.12 can lose on a CPU.

XLA hands large reductions, with the elementwise ops that feed them, to a library whose maximum
and minimum pass over NaN.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.dtypes import is_float


def may_lose_nan(x: Array) -> bool:
    return is_float(x.dtype) and jax.__version_info__ < (0, 12)


def restore_nan(extremes: Array, x: Array, add_up: Callable[[Array], Array]) -> Array:
    """Mends a reduction of `x`, given the sum over the same elements."""
    if not may_lose_nan(x):
        return extremes
    # Magnitudes, since inf - inf would be NaN too.
    return jnp.where(jnp.isnan(add_up(jnp.abs(lax.stop_gradient(x)))), jnp.nan, extremes)


def guard_nan(extremes: Array) -> Array:
    """Keeps an elementwise maximum or minimum out of a reduction that follows, by a select."""
    return jnp.where(jnp.isnan(extremes), jnp.nan, extremes) if may_lose_nan(extremes) else extremes
