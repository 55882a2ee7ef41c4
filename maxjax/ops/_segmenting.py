"""Rows grouped by id, and the ways to combine each group."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax.errors import ShapeError
from maxjax.ops._dtypes import check_integer, index_dtype, is_inexact
from maxjax.ops._shapes import at_most, show


class Segments:
    """The checked ids of a segment op. Its methods take arrays of the shape of `data`."""

    def __init__(self, data: Array, segment_ids: Array, count: Any) -> None:
        check_integer(segment_ids=segment_ids)
        if data.shape[: segment_ids.ndim] != segment_ids.shape:
            raise ShapeError(
                f"the shape of data, {show(data.shape)}, must start with that of segment_ids, "
                f"{show(segment_ids.shape)}."
            )
        if not at_most(0, count):
            raise ShapeError(f"num_segments must be 0 or more, got {count}.")
        self._ids = segment_ids.astype(index_dtype()).ravel()
        self._row_shape = data.shape[segment_ids.ndim :]
        self._count = count

    def combine(self, segment_op: Callable[..., Array], data: Array) -> Array:
        """Applies one of the `jax.ops.segment_*` functions, which drop ids out of range."""
        rows = data.reshape(self._ids.size, *self._row_shape)
        if self._count == 0:  # JAX cannot differentiate a scatter into nothing
            return rows[:0]
        return segment_op(rows, self._ids, self._count)

    def sum(self, data: Array) -> Array:
        return self.combine(jax.ops.segment_sum, data)

    def prod(self, data: Array) -> Array:
        return self.combine(_products if is_inexact(data.dtype) else jax.ops.segment_prod, data)

    def sizes(self) -> Array:
        """Returns how many rows each segment has, in the shape of a result."""
        sizes = jax.ops.segment_sum(jnp.ones_like(self._ids), self._ids, self._count)
        return lax.broadcast_in_dim(sizes, (self._count, *self._row_shape), [0])


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _products(rows: Array, ids: Array, count: Any) -> Array:
    """`jax.ops.segment_prod`, which has no derivative of its own."""
    return jax.ops.segment_prod(rows, ids, count)


@_products.defjvp
def _products_jvp(count: Any, primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    # Differentiate running products of the sorted rows. That divides by nothing, so zeros are safe.
    rows, ids = primals
    order = jnp.argsort(ids)
    sorted_ids = ids[order]
    labels = jnp.expand_dims(sorted_ids, range(1, rows.ndim))

    def multiply(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        (left_label, left_product), (label, product) = left, right
        return label, jnp.where(left_label == label, left_product, 1) * product

    def running_products(rows: Array) -> Array:
        return lax.associative_scan(multiply, (labels, rows[order]))[1]

    _, slopes = jax.jvp(running_products, [rows], [tangents[0]])
    is_last = sorted_ids != jnp.append(sorted_ids, -1)[1:]
    slope = jax.ops.segment_sum(slopes, jnp.where(is_last, sorted_ids, -1), count)
    return _products(rows, ids, count), slope
