"""Writes new keys or values into a cache in place: `cache[b, start[b] + i] = new[b, i]`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxjax.custom._registry import register_launcher
from maxjax.custom._tiling import next_power_of_two
from maxjax.errors import DTypeError, ShapeError
from maxjax.ops._dtypes import check_integer, index_dtype
from maxjax.ops._faults import require
from maxjax.ops._shapes import check_min_rank, show

_WIDEST_TILE = 1024


def _check_write(cache: Array, new: Array, start: Array) -> None:
    check_min_rank(2, cache=cache, new=new)
    check_integer(start=start)
    batch, capacity, *rest = cache.shape
    if new.dtype != cache.dtype:
        raise DTypeError(f"new is {new.dtype} but cache is {cache.dtype}.\nCast it with F.cast.")
    if new.shape != (batch, new.shape[1], *rest):
        raise ShapeError(
            f"new must have shape {show([batch, 'length', *rest])}, got {show(new.shape)}."
        )
    if start.shape not in ((), (1,), (batch,)):
        raise ShapeError(f"start must have shape [] or [{batch}], got {show(start.shape)}.")
    message = f"start holds {{}}, but {new.shape[1]} positions from there must fit in {capacity}."
    require(_starts(cache, new, start)[1], message, start)


def _starts(cache: Array, new: Array, start: Array) -> tuple[Array, Array]:
    """Returns each sequence's first position, and whether all of its new ones fit."""
    start = jnp.broadcast_to(start.astype(index_dtype()), cache.shape[:1])
    return start, (start >= 0) & (start <= cache.shape[1] - new.shape[1])


def kv_cache_write_reference(cache: Array, new: Array, start: Array) -> Array:
    if cache.size == 0:
        return cache
    start, fits = _starts(cache, new, start)
    positions = jnp.where(fits, start, cache.shape[1])[:, None] + jnp.arange(new.shape[1])
    return cache.at[jnp.arange(cache.shape[0])[:, None], positions].set(new, mode="drop")


@register_launcher(
    "maxjax.kv_cache_write",
    reference=kv_cache_write_reference,
    validate=_check_write,
    writes=0,
    moves_only=True,
)
def kv_cache_write(cache: Array, new: Array, start: Array, *, interpret: bool) -> Array:
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import triton

    if new.size == 0 or cache.size == 0:
        return cache
    batch, length, width = *new.shape[:2], math.prod(new.shape[2:])
    tile = min(next_power_of_two(width), _WIDEST_TILE)
    start, fits = _starts(cache, new, start)

    def kernel(_: Any, new_ref: Any, start_ref: Any, cache_ref: Any) -> None:
        # Only the first axis of a CUDA grid may be longer than 65,535.
        sequence, step = pl.program_id(0) // length, pl.program_id(0) % length
        first, offset = start_ref[sequence], pl.program_id(1) * tile
        inside, columns = offset + jnp.arange(tile) < width, pl.ds(offset, tile)

        @pl.when(first >= 0)
        def copy() -> None:
            row = triton.load(new_ref.at[sequence, step, columns], mask=inside)
            triton.store(cache_ref.at[sequence, first + step, columns], row, mask=inside)

    rows = cache.reshape(batch, -1, width)
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(rows.shape, rows.dtype),
        grid=(batch * length, pl.cdiv(width, tile)),
        input_output_aliases={0: 0},
        compiler_params=triton.CompilerParams(),
        interpret=interpret,
    )(rows, new.reshape(batch, length, width), jnp.where(fits, start, -1).astype("int32")).reshape(
        cache.shape
    )
