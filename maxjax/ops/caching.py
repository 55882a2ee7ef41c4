"""The ops on a cache of keys and values, behind both `nn.KVCache` and `F.paged_attention`.

A `span` is `[2, sequences]`: how many positions each holds, and how many of the step's tokens are
its own. With a `table`, the tokens lie end to end. Without one they are `[batch, length]`, and
each row of the batch is a page of its own. `_shared/pools.py` has the two shapes of the pages.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from maxjax._dispatch.define import op_with
from maxjax._kit.checks import none_failed, require
from maxjax._kit.dtypes import check_real, index_dtype, is_float
from maxjax._kit.op import Op, Spec
from maxjax._kit.packed import Stored, unpack
from maxjax._kit.padding import true_shape, true_size
from maxjax._kit.roles import Exact, Size
from maxjax._kit.shapes import is_static, show
from maxjax._kit.sizes import check_broadcasts_to
from maxjax._kit.traits import Sized
from maxjax._types.arrays import Shaped
from maxjax.errors import DTypeError, ShapeError
from maxjax.ops._shared.paged_attention import Scoring, attend
from maxjax.ops._shared.pools import Pool, written
from maxjax.ops._shared.ragged import Sequences

LONGEST = int(np.iinfo(np.int32).max)  # no position or window is beyond it


def _starts_and_counts(span: Array, x: Array) -> tuple[Array, Array]:
    starts, counts = span.astype(index_dtype())
    return starts, jnp.minimum(counts, true_size(true_shape(x)[1]))


@op_with(rule=lambda span, x: Spec(x.shape[:2], index_dtype()), axes=Sized(exact="span"))
def token_positions(span: Exact, x: Exact) -> Array:
    starts, counts = _starts_and_counts(span, x)
    steps = jnp.arange(x.shape[1], dtype=starts.dtype)
    return jnp.where(steps < counts[:, None], starts[:, None] + steps, 0)


@op_with(rule=lambda span, x: Spec((x.shape[0], *x.shape[2:]), x.dtype), axes=Sized(exact="span"))
def last_of_each_row(span: Exact, x: Exact) -> Array:
    last = jnp.maximum(_starts_and_counts(span, x)[1] - 1, 0)
    if is_static(x.shape[1]) and x.shape[1] == 1:
        return x[:, 0]
    return x.at[jnp.arange(x.shape[0]), last].get(mode="promise_in_bounds")


def _append(
    buffer: Exact,
    new: Exact,
    span: Exact,
    check_room: bool,
    table: Exact | None = None,
    part: Exact | None = None,
) -> list[Stored]:
    sequences = what_to_append(buffer, new, span, check_room)
    if 0 in (*buffer.shape, *new.shape, *span.shape, *(() if table is None else table.shape)):
        return [buffer]
    return [written(Pool(buffer, table, part), unpack(new), sequences)]


def what_to_append(buffer: Stored, new: Array, span: Array, check_room: bool) -> Sequences:
    """Returns the sequences' new tokens, which are none once a check has failed."""
    sequences = Sequences.of(span, new)
    if check_room:
        capacity, ends = buffer.shape[2], sequences.starts + sequences.counts
        message = f"the cache is full: a row needs {{}} positions, and its capacity is {capacity}."
        require(ends <= capacity, message, ends)
    ok = none_failed()
    return sequences if ok is None else sequences._replace(counts=sequences.counts * ok)


append = Op(
    _append,
    "KVCache",
    lambda buffer, *_: [Spec(buffer.shape, buffer.dtype)],
    Sized(exact="buffer"),
    updates=1,
    takes_packed=True,
    id="cache_append",
)


@op_with(
    name="paged_read",
    rule=lambda buffer, rows, *_: Spec((rows, *buffer.shape[-2:]), buffer.dtype),
    axes=Sized(exact="buffer"),
    takes_packed=True,
)
def cache_read(buffer: Exact, rows: Size, span: Exact, table: Exact, part: Exact | None) -> Array:
    blank = jnp.zeros((rows, *buffer.shape[-2:]), buffer.dtype)
    if 0 in (*buffer.shape, *table.shape):
        return blank
    owners, positions, is_token = Sequences.of(span, blank).of_rows(blank.shape[0])
    found = Pool(buffer, table, part).read(owners, positions)
    return jnp.where(is_token[:, None, None], found, blank)


def attention_rule(
    query: Shaped,
    keys: Shaped,
    values: Shaped,
    span: Shaped,
    scale: object,
    window: object,
    *,
    table: Shaped | None,
    sinks: Shaped | None,
    bias: Shaped | None,
    **_: object,
) -> Spec:
    *leading, heads = query.shape[:-1]
    if sinks is not None:
        check_real(sinks=sinks)
        if tuple(sinks.shape) != (heads,):
            raise ShapeError(
                f"sinks must be [{heads}], one for each head, got {show(sinks.shape)}."
            )
    if bias is not None:
        if not (is_float(bias.dtype) and bias.shape):
            raise DTypeError(
                f"bias must be floats, [..., keys], got {bias.dtype}{show(bias.shape)}."
            )
        check_broadcasts_to((*leading[:-1], heads, leading[-1], bias.shape[-1]), bias=bias)
    return Spec((*query.shape[:-1], values.shape[1 if table is None else -1]), query.dtype)


def checked_bias(bias: Array | None, sequences: Sequences) -> Array | None:
    """Returns the bias at rank 4, and requires it to cover the keys."""
    if bias is None:
        return None
    keys = true_shape(bias)[-1]
    ends = jnp.where(sequences.counts > 0, sequences.starts + sequences.counts, 0)
    message = f"a sequence has {{}} positions, but bias has {keys} keys."
    require(ends <= true_size(keys), message, ends)
    return unpack(bias)[(None,) * (4 - len(bias.shape))]


HEADS_ARE_EXACT = Sized(exact=lambda query, keys, values, **_: (query.shape[-2:], keys, values))


@op_with(rule=attention_rule, axes=HEADS_ARE_EXACT, takes_packed=True)
def cached_attention(
    query: Exact,
    keys: Exact,
    values: Exact,
    span: Exact,
    scale: float | None,
    window: int | None,
    *,
    table: Exact | None = None,
    key_part: Exact | None = None,
    value_part: Exact | None = None,
    sinks: Exact | None = None,
    bias: Exact | None = None,
    is_causal: bool = True,
    chunk: int | None = None,
) -> Array:
    extras = {"table": table, "sinks": sinks, "bias": bias}
    result = attention_rule(query, keys, values, span, scale, window, **extras)
    sequences, pools = (
        Sequences.of(span, query),
        (Pool(keys, table, key_part), Pool(values, table, value_part)),
    )
    bias, sinks = checked_bias(bias, sequences), None if sinks is None else unpack(sinks)
    sizes = *result.shape, *span.shape, *keys.shape, pools[0].capacity
    if math.prod(sizes) == 0 or (bias is not None and bias.size == 0):
        return jnp.zeros(result.shape, result.dtype)
    scoring = Scoring(scale, is_causal, window, chunk, sinks, bias)
    return attend(unpack(query), *pools, sequences, scoring)
