"""Attention in the form that XLA fuses into one kernel, which never stores all the scores."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.dtypes import at_least_float32, precision
from maxjax.ops._shared.masks import Bias, Keep, Masks, split
from maxjax.ops._tuned._lowering import lowering

Scale = float | Array  # an array only if the head size is symbolic


def _suits(query: Array, key: Array, *others: object) -> bool:
    # For a few queries, as in decoding, rearranging the keys would cost more than it saves.
    batch, length, heads, _ = query.shape
    return length >= 16 and batch * heads * length * key.shape[1] >= 2**19


@lowering(_suits, plain_derivative=True, plain_batch=True)
def by_heads(
    query: Array, key: Array, value: Array, masks: Masks, is_causal: bool, scale: Scale
) -> Array:
    """A query that sees no key gets NaN, for the caller to replace."""
    dtype, group = query.dtype, query.shape[2] // key.shape[2]
    keep, bias = split(masks, at_least_float32(query).dtype)
    if is_causal:
        earlier = jnp.tri(query.shape[1], key.shape[1], dtype=bool)[None, None]
        keep = earlier if keep is None else keep & earlier
    if group > 1:
        key, value = (jnp.repeat(x, group, 2) for x in (key, value))
    query, value = (at_least_float32(x).transpose(0, 2, 1, 3) for x in (query, value))
    key = at_least_float32(key).transpose(0, 2, 3, 1)
    attend = functools.partial(_attend, query * scale, value=value)
    if keep is None:
        result = attend(key, bias)
    else:
        # Adding -inf fuses, and selecting it does not, but only that hides a key that holds NaN.
        hiding = jnp.where(keep, 0 if bias is None else bias, -jnp.inf)
        if keep.shape[2] == 1:
            result = attend(jnp.where(keep, key, 0), hiding)
        else:
            result = lax.cond(
                jnp.isfinite(key.sum()),
                lambda: attend(key, hiding),
                lambda: attend(key, bias, keep),
            )
    return result.transpose(0, 2, 1, 3).astype(dtype)


def _attend(query: Array, key: Array, bias: Bias, keep: Keep = None, *, value: Array) -> Array:
    """JAX 0.10 stores the scores after all, and takes fresh pages for them if they are many."""
    batch, heads, length, _ = query.shape
    scores = length * key.shape[3]
    if jax.__version_info__ >= (0, 11) or scores < 2**18 or batch * heads * scores < 2**23:
        return _attend_at_once(query, key, bias, keep, value)

    def attend_one(place: Array) -> Array:
        def own(x: Array) -> Array:
            sample, head = jnp.divmod(place, heads)
            return x[sample % x.shape[0], head % x.shape[1]][None, None]

        return _attend_at_once(*jax.tree.map(own, (query, key, bias, keep, value)))

    return lax.map(attend_one, jnp.arange(batch * heads)).reshape(batch, heads, length, -1)


def _attend_at_once(query: Array, key: Array, bias: Bias, keep: Keep, value: Array) -> Array:
    scores = jnp.einsum("bhqd,bhdk->bhqk", query, key, precision=precision())
    if bias is not None:
        scores += bias.astype(scores.dtype)
    if keep is not None:
        scores = jnp.where(keep, scores, -jnp.inf)
    return softmax_times(scores, value)


def softmax_times(scores: Array, values: Array) -> Array:
    """Divides after the product, so that XLA makes one kernel that never stores the weights."""
    weights = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
    # These weights add up to more than 1, so huge values are scaled down, and back. That is exact.
    is_huge = jnp.abs(values).max(-2, keepdims=True) > 2.0**96
    shrink = jnp.where(is_huge, 2.0**-31, 1).astype(values.dtype)
    totals = jnp.matmul(weights, values * shrink, precision=precision())
    return totals / weights.sum(-1, keepdims=True) / shrink
