"""Searching and sorting by integer ranks: XLA vectorizes their maxima, and not those of floats."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._kit.dtypes import at_least_float32, is_float
from maxjax.ops._tuned._lowering import batching_itself, lowering

# XLA reduces up to this many elements in one kernel with what computes them.
_BLOCK = 32
_TRUSTED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def _ranks(x: Array, largest: bool = True, nan_wins: bool = False) -> Array:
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


def _has_ranks(dtype: np.dtype) -> bool:
    return is_float(dtype) or dtype.kind in "biu"


def _block_maxima(x: Array, largest: bool, nan_wins: bool = False) -> Array:
    """Returns the highest rank in each whole block of the last axis."""
    count = x.shape[-1] // _BLOCK
    blocks = x[..., : count * _BLOCK].reshape(*x.shape[:-1], count, _BLOCK)
    return _ranks(blocks, largest, nan_wins).max(-1)


def _candidates(x: Array, blocks: Array) -> tuple[Array, Array]:
    """Returns the elements of some blocks, then those after the last whole one, and their indices.

    `x` is a matrix, and `blocks` has a row of block numbers for each of its rows.
    """
    rows, length = x.shape
    starts, end = blocks * _BLOCK, length - length % _BLOCK
    along_rows = lax.GatherDimensionNumbers((2,), (), (1,), (0,), (0,))
    values = lax.gather(x, starts[..., None], along_rows, (1, _BLOCK), mode="promise_in_bounds")
    indices = starts[..., None] + lax.broadcasted_iota(blocks.dtype, values.shape, 2)
    tail = end + lax.broadcasted_iota(blocks.dtype, (rows, length - end), 1)
    return (
        jnp.concatenate([values.reshape(rows, -1), x[:, end:]], 1),
        jnp.concatenate([indices.reshape(rows, -1), tail], 1),
    )


def _suits_argmax(x: Array, find: Callable[..., Array], axis: int, dtype: np.dtype) -> bool:
    is_long = x.shape[axis] >= 4 * _BLOCK and x.size >= 2**14
    return _has_ranks(x.dtype) and axis == x.ndim - 1 and is_long


@lowering(_suits_argmax)
def argmax_by_blocks(x: Array, find: Callable[..., Array], axis: int, dtype: np.dtype) -> Array:
    """`find` is `lax.argmax` or `lax.argmin`, which look at one element at a time."""
    rows, largest = lax.stop_gradient(x).reshape(-1, x.shape[-1]), find is lax.argmax
    block = lax.argmax(_block_maxima(rows, largest, nan_wins=True), 1, dtype)
    values, indices = _candidates(rows, block[:, None])
    best = lax.argmax(_ranks(values, largest, nan_wins=True), 1, dtype)[:, None]
    return jnp.take_along_axis(indices, best, 1, mode="promise_in_bounds").reshape(x.shape[:-1])


def _suits_top_k(x: Array, k: int, largest: bool) -> bool:
    # XLA selects from floats of 32 bits or fewer quickly enough to win while they are few.
    is_quick = at_least_float32(x).dtype == jnp.float32 and x.size < 2**16
    return _has_ranks(x.dtype) and 0 < 4 * k * _BLOCK <= x.shape[-1] and not is_quick


@lowering(_suits_top_k)
def top_k_by_blocks(x: Array, k: int, largest: bool) -> Array:
    """Returns the indices of the best `k`, which lie in the `k` blocks with the best maxima."""
    rows = lax.stop_gradient(x).reshape(-1, x.shape[-1])
    # In their own order, so that the lower index still wins a tie.
    blocks = jnp.sort(_highest(_block_maxima(rows, largest), k))
    values, indices = _candidates(rows, blocks)
    best = _highest(_ranks(values, largest), k)
    return jnp.take_along_axis(indices, best, 1, mode="promise_in_bounds").reshape(*x.shape[:-1], k)


def _highest(keys: Array, k: int) -> Array:
    # XLA sorts any dtype but float32 in full. It ranks floats by their bits, NaN included.
    if keys.dtype.itemsize <= 4:
        keys = keys.astype(jnp.int32)
        keys = lax.bitcast_convert_type(jnp.where(keys < 0, keys ^ (2**31 - 1), keys), jnp.float32)
    return lax.top_k(keys, k)[1]


def _suits_radix(x: Array, axis: int, ascending: bool) -> bool:
    # Its longer compilation would never pay off for a few elements.
    return _has_ranks(x.dtype) and x.shape[axis] >= 256 and 2**11 <= x.size < 2**31


@lowering(_suits_radix)
def argsort_by_radix(x: Array, axis: int, ascending: bool) -> Array:
    """Sorts by radix, since XLA's sort calls a compiled function for every comparison."""
    keys = _ranks(jnp.moveaxis(lax.stop_gradient(x), axis, -1), largest=ascending)
    order = batching_itself(_sort_rows)(keys)
    return jnp.moveaxis(order, -1, axis).astype(int)


def _sort_rows(keys: Array) -> Array:
    """Sorts signed keys by one digit after another, from the lowest, all rows at once."""
    length, key_bits = keys.shape[-1], 8 * keys.dtype.itemsize
    digit_bits = min(key_bits, 8 if length < 2**13 else 11 if length < 2**18 else 16)
    unsigned = (keys.ravel() ^ np.iinfo(keys.dtype).min).astype(f"uint{key_bits}")
    positions = lax.iota(jnp.int32, keys.size)

    def sort_by_digit(place: Array, order: Array) -> Array:
        shifted = unsigned.at[order].get(**_TRUSTED) >> (place * digit_bits).astype(unsigned.dtype)
        digits = shifted.astype(jnp.int32) & (2**digit_bits - 1)
        buckets = (positions // length << digit_bits) + digits
        return _distribute(order, buckets, keys.size // length << digit_bits)

    order = lax.fori_loop(0, -(-key_bits // digit_bits), sort_by_digit, positions)
    return lax.rem(order, np.int32(length)).reshape(keys.shape)


def _distribute(items: Array, buckets: Array, bucket_count: int) -> Array:
    """Returns the items bucket by bucket, in their own order within each."""
    counts = jnp.zeros(bucket_count, jnp.int32).at[buckets].add(1, **_TRUSTED)

    # XLA compiles a loop with a body this small to one kernel. It stores in place only if nothing
    # reads an array's old value, so `last` is advanced first, and read after.
    def place(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        last, placed = state
        bucket = _read(buckets, i)
        last = _write(last, _read(last, bucket) + 1, bucket)
        return last, _write(placed, _read(items, i), _read(last, bucket))

    start = lax.cumsum(counts) - counts - 1, jnp.zeros_like(items)
    return lax.fori_loop(0, len(items), place, start)[1]


_read = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
_write = functools.partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
