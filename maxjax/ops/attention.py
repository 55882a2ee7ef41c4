"""Scaled dot-product attention."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._dispatch.define import op_with
from maxjax._kit.dtypes import at_least_float32, check_real, is_float, is_integer, precision
from maxjax._kit.op import Spec
from maxjax._kit.padding import is_data, is_padded, true_shape, with_tail
from maxjax._kit.roles import Mask, Operand
from maxjax._kit.shapes import is_static, show
from maxjax._kit.traits import Sized
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Length
from maxjax.errors import DTypeError, ShapeError
from maxjax.ops._shared.masks import Masks, causal, kept, split
from maxjax.ops._tuned import vector_product
from maxjax.ops._tuned.attention import Scale, by_heads
from maxjax.ops._tuned.cudnn import Attention, by_cudnn
from maxjax.ops._tuned.tiled_attention import by_tiles


def _attention_rule(
    query: Shaped,
    key: Shaped,
    value: Shaped,
    *,
    mask: Shaped | None,
    is_causal: bool,
    scale: float | None,
) -> Spec:
    check_real(query=query, key=key, value=value)
    for name, x in {"query": query, "key": key, "value": value}.items():
        if len(x.shape) != 4:
            raise ShapeError(
                f"{name} must be [batch, length, heads, dim], got shape {show(x.shape)}."
            )
    batch, length, heads, dim = query.shape
    _, key_length, key_heads, _ = key.shape
    layout = "\nThe layout is [batch, length, heads, dim]: heads come after length."
    if (key.shape[0], key.shape[3]) != (batch, dim):
        raise ShapeError(f"key must have the batch and dim of query, {batch} and {dim}.")
    if tuple(value.shape[:3]) != tuple(key.shape[:3]):
        raise ShapeError(
            f"value must have the batch, length and heads of key, {show(key.shape[:3])}."
        )
    are_counted = is_static(heads) and is_static(key_heads)
    if are_counted and (heads % key_heads if key_heads else heads):
        raise ShapeError(f"query has {heads} heads, not a multiple of key's {key_heads}.{layout}")
    if mask is not None:
        check_mask(mask, (batch, heads, length, key_length))
    dtype = jnp.result_type(query.dtype, key.dtype, value.dtype)
    return Spec((*query.shape[:3], value.shape[3]), dtype if is_float(dtype) else jnp.dtype("f4"))


def check_mask(mask: Shaped, shape: tuple[Length, ...]) -> None:
    check_real(mask=mask)
    if is_integer(mask.dtype):
        raise DTypeError(
            f"mask must be bool, or floats to add to the scores, got {mask.dtype}.\n"
            "If 1 marks what to keep, pass mask != 0."
        )
    pairs = zip(reversed(mask.shape), reversed(shape), strict=False)
    if len(mask.shape) > 4 or any(size not in (1, needed) for size, needed in pairs):
        raise ShapeError(
            f"mask must broadcast to [batch, heads, query length, key length], {show(shape)}, "
            f"got {show(mask.shape)}.\nFor a [batch, key length] mask, pass mask[:, None, None, :]."
        )


@op_with(
    rule=_attention_rule,
    axes=Sized(exact=lambda query, key, **_: query.shape[2:] + key.shape[2:]),
    rowwise=True,
)
def scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    *,
    mask: Mask | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Array:
    """Returns `softmax(query · key * scale + mask) · value`, for each head.

    The result is `[batch, length, heads, value's dim]`. A query that may see no key gives zeros.
    Sums are in float32 at least. On a GPU, 16-bit floats go to cuDNN if it takes their sizes, and
    other calls hold one tile of the scores at a time.

    Args:
        query: `[batch, length, heads, dim]`.
        key: `[batch, key length, key heads, dim]`. With fewer heads than `query`, each serves
            a group of consecutive query heads.
        value: As `key`, but its dim may differ.
        mask: True where a query may see a key, or floats to add to the scores. It broadcasts to
            `[batch, heads, length, key length]`.
        is_causal: Query `i` sees only keys 0 to `i`, on top of `mask`. Both count from the first
            position even if the lengths differ, so queries that follow a cache need a `mask`.
        scale: By default `1 / sqrt(dim)`.

    Example:
        >>> x, value = jnp.zeros((1, 2, 1, 1)), jnp.array([2.0, 4.0]).reshape(1, 2, 1, 1)
        >>> F.scaled_dot_product_attention(x, x, value, is_causal=True).ravel().tolist()
        [2.0, 3.0]
    """
    spec = _attention_rule(query, key, value, mask=mask, is_causal=is_causal, scale=scale)
    if 0 in (*spec.shape, key.shape[1]):
        return jnp.zeros(spec.shape, spec.dtype)
    length, key_length = true_shape(query)[1], true_shape(key)[1]
    key, value = with_tail(key, 0, [1]), with_tail(value, 0, [1])
    query, key, value = (x.astype(spec.dtype) for x in (query, key, value))
    score_dtype = at_least_float32(query).dtype
    dim = query.shape[3]
    default = max(dim, 1) ** -0.5 if is_static(dim) else lax.rsqrt(jnp.asarray(dim, score_dtype))
    masks = [] if mask is None else [mask[(None,) * (4 - mask.ndim)]]
    # With as many keys as queries, being causal hides the tail from every true query.
    is_hidden = is_causal and length == key_length and not is_padded(length - key_length)
    if not is_hidden and (is_key := is_data((1, 1, 1, key_length))) is not None:
        masks.append(is_key[None, None, None])
    call = Attention(_with_xla, is_causal, default if scale is None else scale)
    result = _attend(call, query, key, value, *masks)
    if (keep := kept(masks)) is None:
        return result
    if is_causal:
        keep &= causal(query.shape[1], key.shape[1])
    return jnp.where(keep.any(-1).swapaxes(1, 2)[..., None], result, 0)


_attend = by_cudnn(Attention.with_xla)


@by_tiles
@by_heads
def _with_xla(
    query: Array, key: Array, value: Array, masks: Masks, is_causal: bool, scale: Scale
) -> Array:
    def in_true_float32(query: Array, key: Array, value: Array) -> Array:
        chosen = "highest" if precision() else jax.default_matmul_precision.value
        with jax.default_matmul_precision(chosen):
            return _written_out(query, key, value, masks, is_causal, scale)

    wide = map(at_least_float32, (query, key, value))
    return vector_product.multiply(in_true_float32, query.shape[1:2], *wide).astype(query.dtype)


def _written_out(
    query: Array, key: Array, value: Array, masks: Masks, is_causal: bool, scale: Scale
) -> Array:
    """Computes attention step by step.

    JAX's own function gives a hidden key a finite score, which beats seen scores of -inf.
    """
    batch, length, heads, dim = query.shape
    key_length, key_heads = key.shape[1:3]
    group = heads // key_heads
    groups = query.reshape(batch, length, key_heads, group, dim)
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", groups, key)
    scores = scores.reshape(batch, heads, length, key_length) * scale
    keep, bias = split(masks, scores.dtype)
    if bias is not None:
        scores += bias
    if is_causal:
        earlier = causal(length, key_length)
        keep = earlier if keep is None else keep & earlier
    if keep is not None:
        # The caller replaces a row that sees nothing, but a NaN there would reach the gradient.
        hidden = jnp.where(keep.any(-1, keepdims=True), -jnp.inf, 0)
        scores = jnp.where(keep, scores, hidden)
    weights = jax.nn.softmax(scores).reshape(batch, key_heads, group, length, key_length)
    totals = jnp.einsum("bhgqk,bkhd->bqhgd", weights, value)
    return totals.reshape(batch, length, heads, value.shape[3])
