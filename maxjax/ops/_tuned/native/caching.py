"""The stores into a cache's pages, and attention that reads only the positions in use."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxjax._ir.program import Use
from maxjax._ir.rules import Rule, Site
from maxjax._kit.op import Op, Spec
from maxjax._kit.packed import Packed, Stored, unpack
from maxjax._kit.roles import Exact
from maxjax._kit.traits import Arguments
from maxjax.ops import caching
from maxjax.ops._shared.paged_attention import Scoring, attend
from maxjax.ops._shared.pools import Pool, written
from maxjax.ops._shared.ragged import Sequences
from maxjax.ops._tuned.native.attention import as_kept, call_attend, own_pages, suits_attention
from maxjax.ops._tuned.native.calling import FLOATS, call_handler, kernels_for, run_on_tree
from maxjax.ops._tuned.native.library import choose_kernels


def _spans(sequences: Sequences) -> Array:
    """Even a sequence with a bad position has a key, so that the kernel looks for its page."""
    return jnp.stack([*sequences, jnp.maximum(sequences.starts + sequences.counts, 1)], 1)


def _view(pool: Pool, batch: int) -> tuple[int, ...]:
    """Returns a shape of rank 4 for a pool, and which axes are its pages, time, heads and dim."""
    shape = pool.pages.shape
    if pool.table is None:
        return batch, *pool.heads_and_dim(batch), shape[2], 0, 3, 1, 2
    return math.prod(shape[:-3]), *shape[-3:], 0, 1, 2, 3


def _table(pool: Pool, is_sound: Array) -> Array:
    """A kernel would clamp a bad position. Without pages, its sequence is skipped or gives NaN."""
    table = own_pages(len(is_sound)) if pool.table is None else pool.table.astype(jnp.int32)
    return jnp.where(is_sound[:, None], table, -1)


def _part(pool: Pool) -> Array:
    return jnp.int32(0) if pool.part is None else pool.part.astype(jnp.int32)


def _parts(pool: Pool) -> int:
    return math.prod(pool.pages.shape[1:-3])


def _is_empty(pool: Pool, *others: Stored | None) -> bool:
    return any(x is not None and 0 in x.shape for x in (pool.pages, pool.table, *others))


def _attention(
    query: Exact,
    keys: Exact,
    values: Exact,
    span: Exact,
    scale: float | None,
    window: int | None,
    *,
    table: Exact | None,
    key_part: Exact | None,
    value_part: Exact | None,
    sinks: Exact | None,
    bias: Exact | None,
    is_causal: bool,
    chunk: int | None,
    kernels: str,
) -> Array:
    extras = {"table": table, "sinks": sinks, "bias": bias}
    result = caching.attention_rule(query, keys, values, span, scale, window, **extras)
    sequences, batch = Sequences.of(span, query), span.shape[1]
    bias, sinks = caching.checked_bias(bias, sequences), None if sinks is None else unpack(sinks)
    pools = Pool(keys, table, key_part), Pool(values, table, value_part)
    if _is_empty(pools[0], query, span, bias):
        return jnp.zeros(result.shape, result.dtype)

    def kernel(
        query: Array, keys: Pool, values: Pool, sequences: Sequences, scoring: Scoring
    ) -> Array:
        most = keys.capacity if scoring.bias is None else min(keys.capacity, scoring.bias.shape[3])
        table = _table(
            keys, (sequences.starts >= 0) & (sequences.starts <= most - sequences.counts)
        )
        pages = as_kept(keys.pages), as_kept(values.pages), _spans(sequences), table
        return call_attend(
            kernels,
            result,
            query,
            (*pages, _part(keys), _part(values)),
            scoring,
            key_view=_view(keys, batch),
            value_view=_view(values, batch),
            parts=_parts(keys),
            leaks=False,
        )

    scoring = Scoring(scale, is_causal, window, chunk, sinks, bias)
    return run_on_tree(kernel, attend, result, unpack(query), *pools, sequences, scoring)


def _attending(site: Site, **arguments: Use) -> Arguments | None:
    suits = suits_attention(site, arguments["query"], arguments["keys"], arguments["values"])
    return {**arguments, "kernels": kernels_for(site)} if suits else None


def _append(
    buffer: Exact,
    new: Exact,
    span: Exact,
    check_room: bool,
    table: Exact | None,
    part: Exact | None,
    kernels: str,
) -> list[Stored]:
    sequences, batch = caching.what_to_append(buffer, new, span, check_room), span.shape[1]
    pool, dtype, kept = Pool(buffer, table, part), buffer.dtype, as_kept(buffer)
    if _is_empty(pool, new, span):
        return [buffer]

    def kernel(pool: Pool, new: Array, sequences: Sequences) -> Array:
        pages, rows = as_kept(pool.pages), new.astype(dtype).reshape(-1, *new.shape[-2:])
        table = _table(pool, sequences.starts >= 0)
        arrays = rows.view(pages.dtype), _spans(sequences), table, _part(pool)
        layout = {"view": _view(pool, batch), "parts": _parts(pool)}
        return call_handler("append", kernels, pages.shape, pages, *arrays, **layout)

    def body(pool: Pool, new: Array, sequences: Sequences) -> Array:
        return as_kept(written(pool, new, sequences))

    result = run_on_tree(kernel, body, kept, pool, unpack(new), sequences)
    return [Packed(result, dtype) if isinstance(buffer, Packed) else result]


def _appending(site: Site, **arguments: Use) -> Arguments | None:
    suits = kernels_for(site) and arguments["buffer"].dtype in FLOATS
    return {**arguments, "kernels": kernels_for(site)} if suits else None


def blank_pages(pool: Spec, device: jax.Device) -> Stored:
    """Returns a pool that may hold anything. With the kernels, it takes memory only as it fills."""
    shape, is_packed = tuple(map(int, pool.shape)), pool.dtype == jnp.bfloat16
    dtype = np.dtype(np.uint16) if is_packed else pool.dtype
    kernels, _ = choose_kernels()

    def allocate() -> Array:
        if not (kernels and device.platform == "cpu"):
            return jnp.zeros(shape, dtype)
        return jax.ffi.ffi_call("maxjax_reserve", jax.ShapeDtypeStruct(shape, dtype))()

    pages = jax.jit(allocate, out_shardings=jax.sharding.make_single_device_sharding(device))()
    return Packed(pages, pool.dtype) if is_packed else pages


_ATTENTION = Op(
    _attention,
    "attention",
    caching.attention_rule,
    caching.HEADS_ARE_EXACT,
    takes_packed=True,
    skips_padding=True,
)
_APPEND = dataclasses.replace(caching.append, function=_append, skips_padding=True, id="")

RULES = [
    Rule([caching.append], _appending, _APPEND),
    Rule([caching.cached_attention], _attending, _ATTENTION),
]
