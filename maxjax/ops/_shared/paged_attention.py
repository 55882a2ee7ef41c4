"""Attention over a pool of pages: tiles of queries meet their keys a block at a time.

Each block updates a running softmax. So the memory does not depend on a sequence's length, and the
time depends on the positions in use.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.dtypes import at_least_float32, precision
from maxjax._kit.shapes import is_static
from maxjax.ops._shared.pools import Pool
from maxjax.ops._shared.ragged import Sequences, Tiles
from maxjax.ops._shared.softmax_sums import SoftmaxSums, against
from maxjax.ops._tuned import tensor_cores
from maxjax.ops._tuned._lowering import lowering

_TALLEST_TILE, _PROMPT_TILE = 128, 32
_ROWS_AT_ONCE = 1024
_BLOCK_ELEMENTS = 2**22  # of a block's scores, and of its keys
_NARROWEST_BLOCK, _WIDEST_BLOCK = 16, 512


class Scoring(NamedTuple):
    """How queries weigh keys, as `F.paged_attention` describes. `bias` has rank 4."""

    scale: float | None
    is_causal: bool
    window: int | None
    chunk: int | None
    sinks: Array | None
    bias: Array | None

    def seen_from(self, positions: Array, ends: Array) -> tuple[Array, Array]:
        """Returns the first key that each query sees, and the one after its last."""
        first = jnp.zeros_like(positions)
        if self.window is not None:
            first = jnp.maximum(first, positions - (self.window - 1))
        if self.chunk is not None:
            first = jnp.maximum(first, positions // self.chunk * self.chunk)
        return first, positions + 1 if self.is_causal else ends + 0 * positions


def _tile_sizes(shape: tuple[int, ...], sequences: int) -> tuple[int, int, int]:
    """Returns the height of a tile, how many tiles are worked on at once, and how many times."""
    rows = math.prod(shape[:-2])
    if not (is_static(rows) and is_static(sequences)):
        return 1, rows, 1
    if len(shape) == 4:
        height = min(shape[1], _TALLEST_TILE)
        tiles = sequences * -(-shape[1] // height)
    else:  # with more rows than sequences, some of those are prompts
        usual = 1 if rows <= sequences else max(-(-rows // sequences), _PROMPT_TILE)
        height = min(usual, rows, _TALLEST_TILE)
        tiles = min(rows, (rows + sequences * (height - 1)) // height)
    turns = -(-tiles * height // _ROWS_AT_ONCE)
    return height, -(-tiles // turns), turns


def _attend(
    query: Array, keys: Pool, values: Pool, sequences: Sequences, scoring: Scoring, skips: bool
) -> Array:
    batch, capacity = sequences.counts.shape[0], keys.capacity
    (*leading, heads, dim), (key_heads, value_dim) = query.shape, values.heads_and_dim(batch)
    dtype = at_least_float32(query).dtype
    # A GPU multiplies 16-bit floats as they are, if that rounds neither queries nor keys.
    is_narrow = query.dtype == keys.pages.dtype == values.pages.dtype
    factor = query.dtype if is_narrow and tensor_cores.is_half(query.dtype) else dtype
    size = dim if is_static(dim) else jnp.asarray(dim, dtype)  # a symbolic size has no root
    scale = size**-0.5 if scoring.scale is None else scoring.scale
    rows = query.reshape(math.prod(leading), key_heads, heads // key_heads, dim).astype(factor)
    height, at_once, turns = _tile_sizes(query.shape, batch)
    tiles = Tiles.of(*sequences[:2], rows.shape[0], height, at_once * turns)
    width = _block_width(capacity, at_once * jax.core.max_dim(height * heads, key_heads * dim))

    def of_tiles(owners: Array, own_rows: Array, is_used: Array) -> Array:
        firsts, counts, starts = (x[owners, None] for x in sequences)
        lowest, after = scoring.seen_from(starts + own_rows - firsts, starts + counts)
        is_lost = ((starts < 0) | (after > capacity))[..., None, None, None]
        lowest, after = jnp.where(is_used, lowest, capacity), jnp.where(is_used, after, 0)
        queries = jnp.where(is_used[..., None, None, None], rows[own_rows], 0)

        def add_block(number: Array | int, sums: SoftmaxSums) -> SoftmaxSums:
            start = jnp.asarray(number * width, jnp.int32)
            first = jnp.minimum(start, capacity - width)  # the last block overlaps its neighbour
            at = first + jnp.arange(width, dtype=jnp.int32)
            is_seen = (at >= jnp.maximum(lowest, start)[..., None]) & (at < after[..., None])
            is_read = is_seen.any(1)[..., None, None]  # the others may hold anything
            own_keys, own_values = (
                jnp.where(is_read, x.block(owners, first, width, batch), 0).astype(factor)
                for x in (keys, values)
            )
            scores = _product("tqhgd,tkhd->thqgk", queries, own_keys)
            scores, is_kept = scores * scale, is_seen[:, None, :, None]
            if scoring.bias is not None:
                bias = _bias_of(scoring.bias, own_rows, leading[-1], at, heads).astype(dtype)
                bias = bias.reshape(*queries.shape[:4], width).swapaxes(1, 2)
                is_kept = is_kept & ~jnp.isneginf(bias)
                scores += jnp.maximum(bias, jnp.finfo(dtype).min / 2)
            return sums.merged(_sums(scores, is_kept, own_values, is_seen))

        sums = _start(queries, value_dim, scoring.sinks)
        if not is_static(capacity) or width == capacity:
            sums = add_block(0, sums)
        else:
            last = jnp.minimum(after.max(), capacity) if skips else capacity
            bounds = lowest.min() // width if skips else 0, (last + width - 1) // width
            sums = lax.fori_loop(*bounds, jax.checkpoint(add_block), sums)
        mean = jnp.where(sums.sees, sums.mean(), 0)  # whatever its sink is
        return jnp.where(is_lost, jnp.nan, mean.swapaxes(1, 2)).astype(query.dtype)

    if turns == 1:
        mixed = of_tiles(*tiles[:3])
    else:
        stacked = [x.reshape(turns, at_once, *x.shape[1:]) for x in tiles[:3]]
        mixed = lax.collapse(lax.map(lambda own: of_tiles(*own), stacked), 0, 2)
    return tiles.joined(mixed).reshape(*leading, heads, value_dim)


def _block_width(capacity: int, elements_per_key: int) -> int:
    if not is_static(capacity):
        return capacity
    fitting = _BLOCK_ELEMENTS // elements_per_key if is_static(elements_per_key) else 0
    return min(capacity, _WIDEST_BLOCK, max(fitting // _NARROWEST_BLOCK, 1) * _NARROWEST_BLOCK)


def _bias_of(bias: Array, rows: Array, length: int, at: Array, heads: int) -> Array:
    """Returns `[tiles, height, heads, keys]`. The clipped indices repeat an axis of size 1."""
    samples, steps = jnp.divmod(rows, length)
    found = jnp.take(bias, at, 3, mode="fill").at[samples, :, steps].get(mode="clip")
    return jnp.broadcast_to(found, (*rows.shape, heads, at.shape[0]))


def _start(queries: Array, value_dim: int, sinks: Array | None) -> SoftmaxSums:
    """A sink is a key that every query sees, and whose value is 0."""
    zeros = jnp.zeros_like(at_least_float32(queries).swapaxes(1, 2)[..., :1])
    total, sees = jnp.broadcast_to(zeros, (*zeros.shape[:4], value_dim)), zeros != 0
    if sinks is None:
        return SoftmaxSums(zeros - jnp.inf, zeros, total, sees)
    scores = zeros + sinks.astype(zeros.dtype).reshape(zeros.shape[1], 1, -1, 1)
    peak = lax.stop_gradient(scores)
    return SoftmaxSums(peak, against(peak, scores), total, sees)


def _sums(scores: Array, is_kept: Array, values: Array, is_seen: Array) -> SoftmaxSums:
    """`is_seen` is by position alone, and `is_kept` by the bias too."""
    scores = jnp.where(is_kept, scores, -jnp.inf)
    peak = lax.stop_gradient(scores).max(-1, keepdims=True)
    weights = against(peak, scores)
    sees = jnp.broadcast_to(is_kept.any(-1, keepdims=True), peak.shape)
    return SoftmaxSums(peak, weights.sum(-1, keepdims=True), _mix(weights, values, is_seen), sees)


def _mix(weights: Array, values: Array, is_seen: Array) -> Array:
    """A key that only some of a tile's queries see has the weight 0 for the others.

    But 0 times an infinity is NaN, so those are taken out, and added where they are seen.
    """
    mix = functools.partial(_product, "thqgk,tkhd->thqgd", weights)
    if is_seen.shape[1] == 1:
        return mix(values)
    mixed = mix(jnp.where(jnp.isfinite(values), values, 0))

    def with_infinities(mixed: Array) -> Array:
        for infinity in (jnp.inf, -jnp.inf):  # a NaN counts as both, whose sum it is
            is_it = ((values == infinity) | jnp.isnan(values)).astype(values.dtype)
            met = _product("tqk,tkhd->thqd", is_seen.astype(mixed.dtype), is_it)
            mixed += jnp.where(met > 0, infinity, 0)[:, :, :, None]
        return mixed

    return lax.cond(jnp.isfinite(values).all(), lambda x: x, with_infinities, mixed)


@lowering(lambda formula, x, cached: tensor_cores.is_half(cached.dtype), platform="cuda")
def _on_tensor_cores(formula: str, x: Array, cached: Array) -> Array:
    return tensor_cores.einsum(formula, x.astype(cached.dtype), cached)


@_on_tensor_cores
def _product(formula: str, x: Array, cached: Array) -> Array:
    return jnp.einsum(formula, *map(at_least_float32, (x, cached)), precision=precision())


@lowering(lambda *_: True, platform=None, any_arrays=True, plain_derivative=True)
def _by_blocks_in_use(
    query: Array, keys: Pool, values: Pool, sequences: Sequences, scoring: Scoring
) -> Array:
    """The length of its loop depends on data, so JAX cannot differentiate it in reverse."""
    return _attend(query, keys, values, sequences, scoring, skips=True)


@_by_blocks_in_use
def attend(query: Array, keys: Pool, values: Pool, sequences: Sequences, scoring: Scoring) -> Array:
    """`query` is `[..., heads, dim]`, and not empty. A row that is in no sequence gives 0."""
    return _attend(query, keys, values, sequences, scoring, skips=False)
