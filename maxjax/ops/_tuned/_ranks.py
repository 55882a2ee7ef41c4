"""Integers that order numbers as sorting does: XLA vectorizes their maxima, and not floats'."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._kit.dtypes import at_least_float32, is_float

# XLA reduces up to this many elements in one kernel with what computes them.
BLOCK = 32


def ranks(x: Array, largest: bool = True, nan_wins: bool = False) -> Array:
    """Returns signed integers that are highest for the largest values, or for the smallest.

    -0.0 ranks with 0.0. NaN is the largest value, or with `nan_wins` ranks highest either way.
    """
    x = at_least_float32(x)
    signed = np.dtype(f"i{x.dtype.itemsize}")
    limits = np.iinfo(signed)
    if x.dtype == jnp.bool_ or x.dtype.kind == "u":
        keys = x.astype(signed) ^ limits.min
    elif is_float(x.dtype):
        bits = lax.bitcast_convert_type(x, signed)
        magnitude, info = bits & limits.max, jnp.finfo(x.dtype)
        # XLA's comparisons take subnormal numbers for zero.
        keys = jnp.where(magnitude < 1 << info.nmant, 0, jnp.where(bits < 0, -magnitude, magnitude))
        nan = limits.min if nan_wins and not largest else limits.max
        keys = jnp.where(magnitude > np.array(np.inf, x.dtype).view(signed), nan, keys)
    else:
        keys = x
    return keys if largest else ~keys


def has_ranks(dtype: Any) -> bool:
    return is_float(dtype) or np.dtype(dtype).kind in "biu"


def block_maxima(x: Array, largest: bool, nan_wins: bool = False) -> Array:
    """Returns the highest rank in each whole block of the last axis."""
    count = x.shape[-1] // BLOCK
    blocks = x[..., : count * BLOCK].reshape(*x.shape[:-1], count, BLOCK)
    return ranks(blocks, largest, nan_wins).max(-1)


def candidates(x: Array, blocks: Array) -> tuple[Array, Array]:
    """Returns the elements of some blocks, then those after the last whole one, and their indices.

    `x` is a matrix, and `blocks` has a row of block numbers for each of its rows.
    """
    rows, length = x.shape
    starts, end = blocks * BLOCK, length - length % BLOCK
    along_rows = lax.GatherDimensionNumbers((2,), (), (1,), (0,), (0,))
    values = lax.gather(x, starts[..., None], along_rows, (1, BLOCK), mode="promise_in_bounds")
    indices = starts[..., None] + lax.broadcasted_iota(blocks.dtype, values.shape, 2)
    tail = end + lax.broadcasted_iota(blocks.dtype, (rows, length - end), 1)
    return (
        jnp.concatenate([values.reshape(rows, -1), x[:, end:]], 1),
        jnp.concatenate([indices.reshape(rows, -1), tail], 1),
    )
