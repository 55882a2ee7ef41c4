"""Writes new keys or values into a cache in place: `cache[b, start[b] + i] = new[b, i]`."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, Ref

from maxjax._kit.checks import require
from maxjax._kit.dtypes import check_integer, index_dtype
from maxjax._kit.shapes import check_min_rank, show
from maxjax.custom._backends import THREADS, launch
from maxjax.custom._registry import register_launcher
from maxjax.errors import DTypeError, ShapeError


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

    if new.size == 0 or cache.size == 0:
        return cache
    batch, length, width = *new.shape[:2], math.prod(new.shape[2:])
    tiles = 0 if cache.dtype == jnp.bool_ else width // THREADS  # Mosaic loads no vector of bools
    start, fits = _starts(cache, new, start)

    def kernel(step: Sequence[Array], cache_ref: Ref, new_ref: Ref, start_ref: Ref) -> None:
        # One axis, since only one of a CUDA grid's may be longer than 65,535.
        sequence, position = step[0] // length, step[0] % length
        first = start_ref[sequence]

        def copy(columns: object) -> None:
            cache_ref[sequence, first + position, columns] = new_ref[sequence, position, columns]

        @pl.when(first >= 0)
        def copy_row() -> None:
            if tiles:
                pl.loop(0, tiles)(lambda tile: copy(pl.ds(tile * THREADS, THREADS)))
            pl.loop(tiles * THREADS, width)(copy)

    rows = [x.reshape(batch, -1, width) for x in (cache, new)]
    operands = [*rows, jnp.where(fits, start, -1).astype("int32")]
    (written,) = launch(kernel, operands, [], (batch * length,), writes=[0], interpret=interpret)
    return written.reshape(cache.shape)
