"""Products in which each row has a matrix of its own choice, as in a mixture of experts."""

import inspect
import math

import jax.numpy as jnp
from jax import Array, lax

from maxjax._dispatch.define import op_with
from maxjax._kit.checks import checked_indices
from maxjax._kit.dtypes import check_integer, common_dtype, is_float
from maxjax._kit.op import Spec
from maxjax._kit.padding import is_data, true_shape, with_tail
from maxjax._kit.roles import Exact, Indices
from maxjax._kit.shapes import broadcast_shapes, check_min_rank, check_rank, is_static, show
from maxjax._kit.traits import Sized
from maxjax._types.arrays import Shaped
from maxjax._types.quantization import EncodingLike, QuantizationEncoding, expanded_shape
from maxjax.errors import DTypeError, ShapeError
from maxjax.ops import quantized
from maxjax.ops._shared.ragged import Tiles, firsts_of
from maxjax.ops.products import tensordot

_TALLEST_TILE = 256


def _rule(x: Shaped, weights: Shaped, experts: Shaped, *, encoding: EncodingLike | None) -> Spec:
    check_min_rank(1, x=x)
    check_rank(3, weights=weights)
    check_integer(experts=experts)
    count, outputs, inputs = weights.shape
    if encoding is not None:
        known = quantized.check_blocks("weights", weights, encoding)
        (inputs,) = expanded_shape((int(inputs),), known)
    for name, operand in {"x": x, "weights": x if encoding else weights}.items():
        if not is_float(operand.dtype):
            raise DTypeError(f"{name} must hold real floats, got {operand.dtype}.")
    if x.shape[-1] != inputs or count == 0:
        raise ShapeError(
            f"weights must be [1 or more, out, {x.shape[-1]}], as the last axis of x is, "
            f"got {show((count, outputs, inputs))}."
        )
    rows = broadcast_shapes(**{"the rows of x": x.shape[:-1], "experts": experts.shape})
    return Spec((*rows, outputs), x.dtype if encoding else common_dtype(x, weights))


def by_expert(x: Array, experts: Array, count: int) -> tuple[Array, Array, Array]:
    """Returns the rows of `x` in the order of their experts, that order, and how many each has.

    The padding, and any row whose expert does not exist, comes last.
    """
    shape = jnp.broadcast_shapes(x.shape[:-1], experts.shape)
    masks = is_data(true_shape(experts)), is_data(true_shape(x)[:-1])
    chosen = checked_indices(with_tail(experts, 0), count, 0, "experts").astype(jnp.int32)
    for mask in (mask for mask in masks if mask is not None):
        chosen = jnp.where(mask, chosen, count)
    chosen = jnp.broadcast_to(chosen, shape).ravel()
    order = jnp.argsort(chosen).astype(jnp.int32)
    counts = jnp.zeros(count, jnp.int32).at[chosen].add(1, mode="drop")
    sources = jnp.arange(math.prod(x.shape[:-1]), dtype=jnp.int32).reshape(x.shape[:-1])
    rows = x.reshape(sources.size, x.shape[-1])[jnp.broadcast_to(sources, shape).ravel()[order]]
    return rows, order, counts


def in_first_order(products: Array, order: Array, counts: Array) -> Array:
    """Undoes `by_expert`. A row without an expert gives NaN, as any bad read does."""
    places = jnp.zeros_like(order).at[order].set(jnp.arange(order.size, dtype=order.dtype))
    return jnp.where((places < counts.sum())[:, None], products[places], jnp.nan)


def grouped_products(
    rows: Array, counts: Array, weights: Array, encoding: EncodingLike | None
) -> Array:
    """Multiplies each expert's consecutive rows by its matrix, a tile of them at a time."""
    total, count = rows.shape[0], weights.shape[0]
    height, most = 1, total
    if is_static(total) and is_static(count):
        height = min(1 << (total // count).bit_length() if total > count else 1, _TALLEST_TILE)
        most = min(total, (total + count * (height - 1)) // height)
    tiles = Tiles.of(firsts_of(counts), counts, total, height, most)

    def product(expert: Array, own: Array, is_used: Array) -> Array:
        matrix = lax.dynamic_index_in_dim(weights, expert, keepdims=False)
        x = jnp.where(is_used[:, None], rows[own], 0)
        if encoding is None:
            return inspect.unwrap(tensordot)(x, matrix, (1, 1))
        return quantized.QMATMUL.function(x, matrix, QuantizationEncoding(encoding))

    def if_used(tile: tuple[Array, Array, Array]) -> Array:
        dtype = rows.dtype if encoding else common_dtype(rows, weights)
        blank = jnp.zeros_like(rows, dtype, shape=(height, weights.shape[1]))
        return lax.cond(tile[2][0], product, lambda *_: blank, *tile)

    return tiles.joined(lax.map(if_used, tiles[:3]))


@op_with(rule=_rule, axes=Sized(exact="weights"))
def grouped_matmul(
    x: Exact, weights: Exact, experts: Indices, *, encoding: EncodingLike | None = None
) -> Array:
    """Multiplies each row of `x` by the transpose of its expert's matrix.

    Only the matrices of the experts in use are read. Sums are at least float32.

    Args:
        x: `[..., in]`.
        weights: `[count, out, in]`, or with an `encoding` the bytes of its blocks, as in `qmatmul`.
        experts: Indices into `weights`, in any order, which broadcast with the rows of `x`. So
            `[tokens, 1, in]` and `[tokens, k]` give `[tokens, k, out]`.

    Example:
        >>> weights = jnp.array([[[1.0, 0.0]], [[0.0, 10.0]]])
        >>> F.grouped_matmul(jnp.array([[1.0, 2.0]]), weights, jnp.array([1, 0])).tolist()
        [[20.0], [1.0]]
    """
    result = _rule(x, weights, experts, encoding=encoding)
    if 0 in result.shape:
        return jnp.zeros(result.shape, result.dtype)
    rows, order, counts = by_expert(x, experts, weights.shape[0])
    products = grouped_products(rows, counts, weights, encoding)
    return in_first_order(products, order, counts).reshape(result.shape)
