"""What the plain and the tuned running totals share."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax.ops._dtypes import widened, widest


def to_accumulate(x: Array) -> Array:
    """Casts floats to the next wider type, where there is one."""
    return x.astype(widest(np.float64)) if x.dtype == jnp.float32 else widened(x)


def shifted(x: Array, axis: int, reverse: bool, first: int = 0) -> Array:
    """Moves each element one step on along an axis, and starts each line with `first`."""
    shift = [(0, 0, 0)] * x.ndim
    shift[axis] = (-1, 1, 0) if reverse else (1, -1, 0)
    return lax.pad(x, jnp.asarray(first, x.dtype), shift)
