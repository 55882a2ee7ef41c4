"""`argsort` as a radix sort: XLA's sort calls a compiled function for every comparison."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax.ops._tuned._lowering import batching_itself, lowering
from maxjax.ops._tuned._ranks import has_ranks, ranks

_TRUSTED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def _suits(x: Array, axis: int, ascending: bool) -> bool:
    # Its longer compilation would never pay off for a few elements.
    return has_ranks(x.dtype) and x.shape[axis] >= 256 and 2**11 <= x.size < 2**31


@lowering(_suits)
def by_radix(x: Array, axis: int, ascending: bool) -> Array:
    keys = ranks(jnp.moveaxis(lax.stop_gradient(x), axis, -1), largest=ascending)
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
        last = _write(last, bucket, _read(last, bucket) + 1)
        return last, _write(placed, _read(last, bucket), _read(items, i))

    start = lax.cumsum(counts) - counts - 1, jnp.zeros_like(items)
    return lax.fori_loop(0, len(items), place, start)[1]


def _read(x: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)


def _write(x: Array, index: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(x, value, index, 0, allow_negative_indices=False)
