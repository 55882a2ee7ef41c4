"""Rows grouped by id, and the ways to combine each group."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.dtypes import check_integer, index_dtype
from maxjax._kit.shapes import show
from maxjax._kit.sizes import check_not_negative
from maxjax.errors import ShapeError
from maxjax.ops._shared.combining import multiply


class Segments:
    """The checked ids of a segment op. Its methods take arrays of the shape of `data`."""

    def __init__(self, data: Array, segment_ids: Array, count: Any) -> None:
        check_integer(segment_ids=segment_ids)
        if data.shape[: segment_ids.ndim] != segment_ids.shape:
            raise ShapeError(
                f"the shape of data, {show(data.shape)}, must start with that of segment_ids, "
                f"{show(segment_ids.shape)}."
            )
        check_not_negative(num_segments=count)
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
        return self.combine(_products, data)

    def sizes(self) -> Array:
        """Returns how many rows each segment has, in the shape of a result."""
        sizes = jax.ops.segment_sum(jnp.ones_like(self._ids), self._ids, self._count)
        return lax.broadcast_in_dim(sizes, (self._count, *self._row_shape), [0])


def _products(rows: Array, ids: Array, count: Any) -> Array:
    """`jax.ops.segment_prod`, which has no derivative of its own."""
    ones = jnp.ones((count, *rows.shape[1:]), rows.dtype)
    return multiply(ones, (jnp.where(ids < 0, count, ids),), rows)
