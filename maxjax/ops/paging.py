"""A cache of keys and values in pages, for steps on the new tokens of many sequences at once."""

import math
import operator
from collections.abc import Sequence
from typing import SupportsIndex, TypeAlias, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from maxjax._dispatch import mode
from maxjax._dispatch.define import call_op, composite, named_in_errors, op_with
from maxjax._dispatch.dispatcher import pinned_to
from maxjax._dispatch.handles import described, shape_of, unwrapped
from maxjax._kit.checks import checked_indices, require
from maxjax._kit.dtypes import check_integer, index_dtype
from maxjax._kit.op import Spec
from maxjax._kit.padding import is_data, true_shape, true_size, with_tail
from maxjax._kit.roles import Exact, Exacts, Size, Sizes
from maxjax._kit.shapes import check_rank, holds_tracer, is_static, is_tensor, show
from maxjax._kit.sizes import may_equal
from maxjax._kit.traits import SIZED, Sized
from maxjax._types.arrays import Shaped, TensorLike
from maxjax._types.defaults import chosen_device, setting
from maxjax._types.dim import DimLike, Length
from maxjax.dtype import DType
from maxjax.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    OutOfRangeError,
    ShapeError,
    UsageError,
)
from maxjax.ops import caching
from maxjax.ops._shared.ragged import Sequences
from maxjax.ops.stores import check_destination

Index: TypeAlias = SupportsIndex | TensorLike


@named_in_errors
def paged_store(
    pool: TensorLike,
    new: TensorLike,
    table: TensorLike,
    lengths: TensorLike,
    offsets: TensorLike,
    *,
    at: Index | Sequence[Index] = (),
) -> None:
    """Writes a step's keys or values into a pool in place, after those that each sequence has.

    The step is a *ragged batch*: the new tokens of all sequences lie end to end. Row `r` of
    sequence `s` has the position `p = lengths[s] + r - offsets[s]`, which is slot `p % page size`
    of the page `table[s, p // page size]`. Nothing advances `lengths`.

    Args:
        pool: Floats, `[pages, ..., page size, heads, dim]`. What a page held before has no effect.
        new: `[rows, heads, dim]`. It is cast to the pool's dtype.
        table: `[sequences, pages of each]`. Entries past a sequence's end are not read.
        lengths: `[sequences]`, how many positions each had before this step.
        offsets: `[sequences + 1]`, rising from 0. Rows from the last one on are in no sequence.
        at: An int or a scalar tensor for each of the pool's axes `...`, such as a layer.

    Raises:
        IndexError: If a position has no page in the pool. Nothing is written.

    Example:
        >>> pool, table = Tensor.zeros([3, 2, 1, 1]), np.array([[2, 0], [1, 9]])
        >>> new = Tensor([5, 6, 7]).reshape([3, 1, 1])
        >>> F.paged_store(pool, new, table, lengths=np.array([1, 0]), offsets=np.array([0, 2, 3]))
        >>> pool.reshape([3, 2]).tolist()
        [[6.0, 0.0], [7.0, 0.0], [0.0, 5.0]]
    """
    check_destination(pool, "pool")
    _check_floats(pool=pool, new=new)
    shape = _pool_shape("pool", pool)
    if len(rows := shape_of(new)) != 3 or tuple(rows[1:]) != tuple(shape[-2:]):
        raise ShapeError(f"new must be [rows, {shape[-2]}, {shape[-1]}], got {show(rows)}.")

    def store() -> None:
        span = _paged_span(table, lengths, offsets, rows[0], pool=pool, new=new)
        call_op(caching.append, pool, new, span, False, table, _part("at", at, shape))

    mode.giving_tensors(store)


@composite
def paged_read(
    pool: TensorLike,
    rows: DimLike,
    table: TensorLike,
    lengths: TensorLike,
    offsets: TensorLike,
    *,
    at: Index | Sequence[Index] = (),
) -> Array:
    """Returns `[rows, heads, dim]`: what the pool holds at the positions of a ragged batch.

    The arguments are those of `paged_store`. A row that is in no sequence gives zeros.

    Example:
        >>> pool, ends = jnp.arange(4.0).reshape(2, 2, 1, 1), np.array([0, 3])
        >>> F.paged_read(pool, 3, np.array([[1, 0]]), np.array([0]), ends).ravel().tolist()
        [2.0, 3.0, 0.0]
    """
    _check_floats(pool=pool)
    shape = _pool_shape("pool", pool)
    span = _paged_span(table, lengths, offsets, rows, pool=pool)
    return caching.cache_read(pool, rows, span, table, _part("at", at, shape))  # type: ignore[return-value]


@composite
def paged_attention(
    query: TensorLike,
    keys: TensorLike,
    values: TensorLike,
    table: TensorLike,
    lengths: TensorLike,
    offsets: TensorLike,
    *,
    keys_at: Index | Sequence[Index] = (),
    values_at: Index | Sequence[Index] = (),
    scale: float | None = None,
    is_causal: bool = True,
    window: int | None = None,
    chunk: int | None = None,
    sinks: TensorLike | None = None,
    bias: TensorLike | None = None,
) -> Array:
    """Attends from each row of a ragged batch to the keys and values of its own sequence.

    Store the step's keys and values first: `paged_store` describes the batch and the pools. The
    result is `[rows, heads, value's dim]`. Sums are in float32 at least. A row that is in no
    sequence, or sees no key, gives zeros.

    Args:
        query: `[rows, heads, dim]`. With fewer heads in the pools, each of those serves a group
            of consecutive query heads.
        keys: A pool. `values` may be the same one, with another index in `values_at`.
        scale: Of the scores, by default `1 / sqrt(dim)`.
        is_causal: If false, a query also sees the later tokens of its step.
        window: A query sees only this many positions, its own included.
        chunk: A query sees only the positions `p` that have its own `p // chunk`.
        sinks: `[heads]`. Each is a score that joins its head's softmax, and has no value.
        bias: Floats to add to the scores, which broadcast to `[heads, rows, keys]`. The last axis
            is a key's position, and must cover the longest sequence. -inf hides a key.

    Example:
        >>> pool = jnp.array([2.0, 4.0, 9.0, 0.0]).reshape(2, 2, 1, 1)
        >>> batch = np.array([[0], [1]]), np.array([0, 0]), np.array([0, 2, 3])
        >>> F.paged_attention(jnp.zeros((3, 1, 1)), pool, pool, *batch).ravel().tolist()
        [2.0, 3.0, 9.0]
    """
    _check_floats(query=query, keys=keys, values=values)
    shape, value_shape = _pool_shape("keys", keys), _pool_shape("values", values)
    if tuple(shape[:-1]) != tuple(value_shape[:-1]):
        raise ShapeError(
            f"values must be shaped as keys but for dim, {show(shape)}, got {show(value_shape)}."
        )
    rows, (*_, heads, dim) = shape_of(query), shape
    is_grouped = len(rows) == 3 and not (is_static(rows[1] + heads) and rows[1] % max(heads, 1))
    if not is_grouped or rows[2] != dim:
        raise ShapeError(f"query must be [rows, a multiple of {heads}, {dim}], got {show(rows)}.")
    if not is_causal and (window, chunk) != (None, None):
        raise ArgumentError("a window or a chunk needs is_causal=True.")
    return caching.cached_attention(  # type: ignore[return-value]
        query,
        keys,
        values,
        _paged_span(table, lengths, offsets, rows[0], keys=keys, values=values, query=query),
        scale,
        reach("window", window),
        table=table,
        key_part=_part("keys_at", keys_at, shape),
        value_part=_part("values_at", values_at, shape),
        sinks=sinks,
        bias=bias,
        is_causal=is_causal,
        chunk=reach("chunk", chunk),
    )


@composite
def ragged_positions(rows: DimLike, lengths: TensorLike, offsets: TensorLike) -> Array:
    """Returns the int64 position of each row of a ragged batch, and 0 for one in no sequence.

    The arguments are those of `paged_store`.

    Example:
        >>> F.ragged_positions(3, jnp.array([7, 0]), jnp.array([0, 1, 3])).tolist()
        [7, 0, 1]
    """
    return _positions(_span(lengths, offsets, rows, None, None), rows)  # type: ignore[return-value]


@op_with(id="ragged_positions", rule=lambda span, rows: Spec((rows,), index_dtype()), axes=SIZED)
def _positions(span: Exact, rows: Size) -> Array:
    blank = jnp.zeros((rows, 1, 1), index_dtype())
    if span.size == 0:
        return blank.ravel()
    _, positions, is_token = Sequences.of(span, blank).of_rows(blank.shape[0])
    return jnp.where(is_token, positions, blank.ravel())


def reach(argument: str, size: int | None) -> int | None:
    """Checks a window or a chunk. One that is longer than any sequence hides nothing."""
    if size is None:
        return None
    if holds_tracer(described(size)):
        raise UsageError(
            f"{argument} must be an int, got a traced value.\n"
            "It fixes what is compiled: under jax.jit, mark it with static_argnums."
        )
    if not isinstance(size, SupportsIndex):
        raise UsageError(f"{argument} must be an int, got {size!r}.")
    if (number := operator.index(size)) < 1:
        raise ArgumentError(f"{argument} must be 1 or more, got {number}.")
    return min(number, caching.LONGEST)


def _check_floats(**operands: object) -> None:
    for name, x in operands.items():
        if not (is_tensor(x) and DType(described(x).dtype).is_float()):
            got = described(x).dtype if is_tensor(x) else type(x).__name__
            raise DTypeError(f"{name} must be a tensor of floats, got {got}.")


def _pool_shape(name: str, pool: object) -> Sequence[Length]:
    if len(shape := shape_of(pool)) < 4:
        raise ShapeError(f"{name} must be [pages, ..., page size, heads, dim], got {show(shape)}.")
    return shape


def _paged_span(
    table: TensorLike, lengths: TensorLike, offsets: TensorLike, rows: DimLike, **others: TensorLike
) -> TensorLike:
    """Checks a batch against the pool that is first of `others`, and on the device of those."""
    if table is None:
        raise UsageError("table must be a tensor of integers, got None.")
    operands = {**others, "table": table, "lengths": lengths, "offsets": offsets}
    places = [(name, place) for name, x in operands.items() if (place := pinned_to(x))]
    first, device = places[0] if places else ("", chosen_device.get())
    for name, place in places:
        if place != device:
            raise DeviceError(
                f"{first} is on {device} but {name} is on {place}.\n"
                "Nothing moves by itself: use .to(device) or F.transfer_to."
            )
    shape = shape_of(next(iter(others.values())))
    with setting(chosen_device, device):  # or a batch of NumPy arrays would not follow the pool
        return _span(lengths, offsets, rows, table, (shape[0], shape[-3]))


def _part(argument: str, at: Index | Sequence[Index], pool: Sequence[Length]) -> object:
    """Returns one flat index for a pool's middle axes, or None if it has none."""
    indices = [unwrapped(x) for x in (at if isinstance(at, Sequence) else [at])]
    if len(indices) != len(sizes := tuple(pool[1:-3])):
        raise ShapeError(
            f"{argument} needs {len(sizes)} indices for a pool of shape {show(pool)}, "
            f"got {len(indices)}."
        )
    if not all(isinstance(x, int | np.integer) for x in (*indices, *sizes)):
        return _flat_index(indices, sizes)
    flat = 0
    for index, size in zip(cast(list[int], indices), map(int, sizes), strict=True):
        if not -size <= index < size:
            raise OutOfRangeError(f"{argument} holds {index}, out of range for size {size}.")
        flat = flat * size + int(index) % size
    return np.int32(flat) if sizes else None


def _flat_index_rule(at: Sequence[Shaped], sizes: object) -> Spec:
    for index in at:
        check_integer(at=index)
        if math.prod(index.shape) != 1:
            raise ShapeError(f"an index into a pool must be a scalar, got {show(index.shape)}.")
    return Spec((), np.dtype(np.int32))


@op_with(
    name="paged cache",
    id="pool_part",
    rule=_flat_index_rule,
    axes=Sized(exact="sizes"),
    is_shared=True,
)
def _flat_index(at: Exacts, sizes: Sizes) -> Array:
    flat = jnp.zeros(*_flat_index_rule(at, sizes)[:2])
    for axis, (index, size) in enumerate(zip(at, sizes, strict=True), 1):
        own = checked_indices(index.reshape(()), size, axis, "at").astype(flat.dtype)
        flat = jnp.where((flat >= 0) & (own < size), flat * size + own, -1)
    return flat


def _span_rule(
    lengths: Shaped, offsets: Shaped, rows: Length, table: Shaped | None, pool: object
) -> Spec:
    check_integer(lengths=lengths, offsets=offsets)
    check_rank(1, lengths=lengths, offsets=offsets)
    (count,) = lengths.shape
    if not may_equal(offsets.shape[0], count + 1):
        raise ShapeError(f"{count} sequences need {count + 1} offsets, got {offsets.shape[0]}.")
    if table is not None:
        check_integer(table=table)
        if len(table.shape) != 2 or table.shape[0] != count:
            raise ShapeError(f"table must be [{count}, pages of each], got {show(table.shape)}.")
    return Spec((2, count), np.dtype(np.int32))


@op_with(
    name="paged cache", id="ragged_span", rule=_span_rule, axes=Sized(exact="pool"), is_shared=True
)
def _span(
    lengths: Exact, offsets: Exact, rows: Size, table: Exact | None, pool: Sizes | None
) -> Array:
    """Checks a batch, for all the layers of a step. `pool` is the count and size of the pages."""
    _span_rule(lengths, offsets, rows, table, pool)
    is_sequence = is_data(true_shape(lengths))
    starts, ends = with_tail(lengths, 0).astype(index_dtype()), offsets.astype(index_dtype())
    ends = jnp.take(ends, jnp.arange(starts.shape[0] + 1), mode="clip")
    counts = jnp.diff(ends) if is_sequence is None else jnp.where(is_sequence, jnp.diff(ends), 0)
    starts_at_0, rises, fits = ends[0] == 0, counts >= 0, counts.sum() <= true_size(rows)
    require(starts_at_0, "offsets must start at 0, got {}.", ends[0], ArgumentError)
    require(rises, "offsets must not fall, but fall to {}.", ends[1:], ArgumentError)
    message = f"offsets end at {{}}, but the batch has {rows} rows."
    require(fits, message, counts.sum())
    is_length = (starts >= 0) & (starts <= caching.LONGEST - counts)
    require(is_length, "lengths holds {}, which is no length.", starts)
    if table is not None and pool is not None:
        (pages, size), width = pool, true_shape(table)[1]
        held = jnp.where(counts > 0, starts + counts, 0)
        message = f"a sequence has {{}} positions, but the table has {width} pages of {size}."
        require(held <= true_size(width) * size, message, held)
        entries = table.astype(index_dtype())
        is_idle = jnp.arange(table.shape[1]) * size >= held[:, None]
        message = f"the table holds {{}} for a position in use, but the pool has {pages} pages."
        require(is_idle | ((entries >= 0) & (entries < pages)), message, entries)
    # Where no check can raise, negative positions drop the writes and make the reads NaN.
    starts = jnp.where(starts_at_0 & rises.all() & fits & is_length, starts, -caching.LONGEST)
    return jnp.stack([starts, counts]).astype(np.int32)
