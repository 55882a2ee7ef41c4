"""Attention for a GPU, which holds one tile of the scores and of the masks at a time."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.dtypes import at_least_float32
from maxjax.ops._shared.masks import Masks, split
from maxjax.ops._shared.softmax_sums import SoftmaxSums, against
from maxjax.ops._tuned import tensor_cores
from maxjax.ops._tuned._lowering import lowering
from maxjax.ops._tuned.attention import Scale
from maxjax.ops._tuned.stepping import can_step_over, even_width, in_parts, start_of

_TILE_SCORES = 2**23  # 32 MiB of float32, over all sequences and heads
_SHORTEST_SIDE = 128


def _tile(query: Array, key: Array) -> tuple[int, int]:
    """Returns how many queries and keys a tile has."""
    (batch, length, heads, _), key_length = query.shape, key.shape[1]
    if length == 1:  # decoding, whose scores take less room than its keys
        return length, key_length
    area = _TILE_SCORES // (batch * heads)
    height = even_width(length, max(area // key_length, _SHORTEST_SIDE))
    return height, even_width(key_length, max(area // height, _SHORTEST_SIDE))


def _suits(query: Array, key: Array, value: Array, masks: Masks, *options: object) -> bool:
    return can_step_over(query, key, value, *masks) and (
        tensor_cores.is_half(query.dtype) or _tile(query, key) != (query.shape[1], key.shape[1])
    )


@lowering(_suits, platform="cuda", any_arrays=True)
def by_tiles(
    query: Array, key: Array, value: Array, masks: Masks, is_causal: bool, scale: Scale
) -> Array:
    (batch, length, heads, dim), (_, key_length, key_heads, _) = query.shape, key.shape
    height, width = _tile(query, key)
    grouped = batch, key_heads, heads // key_heads, height
    # So that huge values add up without overflow. Those of float16 always do.
    shrink = 1.0 if query.dtype == jnp.float16 else 2.0 ** -key_length.bit_length()

    def sums_of(top: Array, number: Array) -> SoftmaxSums:
        left = start_of(number, width, key_length)
        queries = _part(query, top, height, 1).reshape(batch, height, key_heads, -1, dim)
        keys, values = _part(key, left, width, 1), _part(value, left, width, 1)
        tiles = [_part(_part(mask, top, height, 2), left, width, 3) for mask in masks]
        columns = (left + jnp.arange(width, dtype=left.dtype))[None, None, None]
        if is_causal:
            tiles.append(top + jnp.arange(height, dtype=top.dtype)[None, None, :, None] >= columns)
        if key_length % width:
            tiles.append(is_new := columns >= number * width)
            values = jnp.where(is_new.reshape(1, width, 1, 1), values, 0)

        queries, keys, values = map(tensor_cores.as_factor, (queries, keys, values))
        # In any other order XLA lays the scores out by keys, and transposes a whole mask to match.
        queries = queries.transpose(0, 2, 3, 1, 4)
        scores = tensor_cores.einsum("bhgqd,bkhd->bhgqk", queries, keys) * scale
        scores = scores.reshape(batch, heads, height, width)
        keep, bias = split(tiles, scores.dtype)
        scores = scores if bias is None else scores + bias
        scores = scores if keep is None else jnp.where(keep, scores, -jnp.inf)
        sees = jnp.broadcast_to(True if keep is None else keep.any(-1), scores.shape[:3])

        scores = scores.reshape(*grouped, width)
        peak = lax.stop_gradient(scores.max(-1, keepdims=True))
        weights = (against(peak, scores) * shrink).astype(values.dtype)
        total = tensor_cores.einsum("bhgqk,bkhd->bhgqd", weights, values)
        weight = at_least_float32(weights).sum(-1, keepdims=True)
        return SoftmaxSums(peak, weight, total, sees.reshape(peak.shape))

    def rows_from(top: Array) -> Array:
        sums = _over_keys(functools.partial(sums_of, top), -(-key_length // width))
        rows = sums.mean().astype(query.dtype)
        return rows.transpose(0, 3, 1, 2, 4).reshape(batch, height, heads, -1)

    return in_parts(rows_from, height, length)


def _part(x: Array, start: Array, size: int, axis: int) -> Array:
    """An axis that is no longer, as one that is broadcast, stays whole."""
    return x if x.shape[axis] <= size else lax.dynamic_slice_in_dim(x, start, size, axis)


def _over_keys(sums_of: Callable[[Array], SoftmaxSums], count: int) -> SoftmaxSums:
    if count == 1:
        return sums_of(jnp.int32(0))
    sums_of = jax.checkpoint(sums_of)

    def step(old: SoftmaxSums, number: Array) -> tuple[SoftmaxSums, None]:
        return old.merged(sums_of(number)), None

    like = sums_of(jnp.int32(0))  # for its types alone
    nothing = SoftmaxSums(jnp.full_like(like.peak, -jnp.inf), *map(jnp.zeros_like, like[1:]))
    return lax.scan(step, nothing, jnp.arange(count, dtype=jnp.int32))[0]
