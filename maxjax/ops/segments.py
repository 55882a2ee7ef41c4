"""Reductions over the groups that integer ids define, and histograms."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._dispatch.define import composite, op_with, settle_size
from maxjax._kit.checks import require
from maxjax._kit.dtypes import (
    as_float,
    at_least_float32,
    check_integer,
    check_real,
    index_dtype,
    is_integer,
    promote,
)
from maxjax._kit.padding import true_shape, with_tail
from maxjax._kit.roles import Exact, Indices, Operand, Size
from maxjax._kit.shapes import check_rank, show
from maxjax._kit.sizes import check_not_negative
from maxjax._kit.traits import SIZED
from maxjax._types.dim import DimLike, Length
from maxjax.errors import ShapeError
from maxjax.ops._shared.combining import multiply
from maxjax.ops._shared.reducing import countable, divide, integer_mean
from maxjax.ops._shared.rereading import spread


@composite
def segment_sum(data: Operand, segment_ids: Indices, num_segments: Size | None = None) -> Array:
    """Adds up the rows of `data` that share an id, in its dtype. An empty segment is 0.

    Args:
        segment_ids: Integers in any order, shaped as the leading axes of `data`. Those axes become
            one, of size `num_segments`. Rows whose id is negative or too large are dropped.
        num_segments: By default the largest id plus 1. Required under `jit` and in a graph.

    Example:
        >>> F.segment_sum(jnp.array([1, 2, 3, 4]), jnp.array([2, 0, 2, -1])).tolist()
        [2, 0, 4]
    """
    return _segment_sum(data, segment_ids, _settle(segment_ids, num_segments))


@composite
def segment_prod(data: Operand, segment_ids: Indices, num_segments: Size | None = None) -> Array:
    """Multiplies the rows that share an id, given as in `segment_sum`. An empty segment is 1.

    Example:
        >>> F.segment_prod(jnp.array([2, 3, 4]), jnp.array([0, 2, 0]), 3).tolist()
        [8, 1, 3]
    """
    return _segment_prod(data, segment_ids, _settle(segment_ids, num_segments))


@composite
def segment_mean(data: Operand, segment_ids: Indices, num_segments: Size | None = None) -> Array:
    """Averages the rows that share an id, given as in `segment_sum`. An empty segment is 0.

    The mean of integers is rounded toward zero, and never overflows.

    Example:
        >>> F.segment_mean(jnp.array([2.0, 3.0, 5.0]), jnp.array([0, 2, 0]), 3).tolist()
        [3.5, 0.0, 3.0]
    """
    return _segment_mean(data, segment_ids, _settle(segment_ids, num_segments))


@composite
def segment_sqrt_n(data: Operand, segment_ids: Indices, num_segments: Size | None = None) -> Array:
    """Returns `segment_sum` over the square root of each segment's size, as a float.

    Example:
        >>> F.segment_sqrt_n(jnp.array([1, 2, 3, 4]), jnp.array([0, 0, 0, 0]), 2).tolist()
        [5.0, 0.0]
    """
    return _segment_sqrt_n(data, segment_ids, _settle(segment_ids, num_segments))


@composite
def segment_max(
    data: Operand,
    segment_ids: Indices,
    num_segments: Size | None = None,
    *,
    fill_value: Operand = 0,
) -> Array:
    """Returns the largest of the rows that share an id, given as in `segment_sum`.

    Args:
        fill_value: The scalar that an empty segment holds.

    Example:
        >>> F.segment_max(jnp.array([-2, -3, -4]), jnp.array([0, 2, 0]), 3).tolist()
        [-2, 0, -3]
    """
    return _segment_max(data, segment_ids, _settle(segment_ids, num_segments), fill_value)


@composite
def segment_min(
    data: Operand,
    segment_ids: Indices,
    num_segments: Size | None = None,
    *,
    fill_value: Operand = 0,
) -> Array:
    """Returns the smallest of the rows that share an id, given as in `segment_sum`.

    Args:
        fill_value: The scalar that an empty segment holds.

    Example:
        >>> F.segment_min(jnp.array([2, 3, 4]), jnp.array([0, 2, 0]), 3, fill_value=9).tolist()
        [2, 9, 3]
    """
    return _segment_min(data, segment_ids, _settle(segment_ids, num_segments), fill_value)


def _settle(segment_ids: Indices, num_segments: DimLike | None) -> Length:
    return settle_size("num_segments", num_segments, lambda: _count_segments(segment_ids))


@op_with(axes=SIZED)
def _count_segments(segment_ids: Indices) -> Array:
    check_integer(segment_ids=segment_ids)
    return _past_largest(segment_ids)


def _past_largest(ids: Array) -> Array:
    return jnp.max(_signed(ids), initial=-1) + 1


def _signed(ids: Array) -> Array:
    """Negative ids are dropped, and so is a tail."""
    return with_tail(ids.astype(index_dtype()), -1, shape=true_shape(ids))


@op_with(axes=SIZED)
def _segment_sum(data: Operand, segment_ids: Indices, num_segments: Size) -> Array:
    data = countable(data)
    return _Segments(data, segment_ids, num_segments).sum(at_least_float32(data)).astype(data.dtype)


@op_with(axes=SIZED)
def _segment_prod(data: Operand, segment_ids: Indices, num_segments: Size) -> Array:
    data = countable(data)
    segments = _Segments(data, segment_ids, num_segments)
    return segments.combine(_products, at_least_float32(data)).astype(data.dtype)


@op_with(axes=SIZED)
def _segment_mean(data: Operand, segment_ids: Indices, num_segments: Size) -> Array:
    segments = _Segments(data, segment_ids, num_segments)
    if is_integer(data.dtype):
        return integer_mean(data, segments.sum, segments.sizes())
    data = as_float(data)
    totals = segments.sum(at_least_float32(data))
    return divide(totals, jnp.maximum(segments.sizes(), 1)).astype(data.dtype)


@op_with(axes=SIZED)
def _segment_sqrt_n(data: Operand, segment_ids: Indices, num_segments: Size) -> Array:
    check_real(data=data)
    segments = _Segments(data, segment_ids, num_segments)
    data = as_float(data)
    totals = segments.sum(at_least_float32(data))
    sizes = jnp.maximum(segments.sizes(), 1).astype(totals.dtype)
    return (totals / jnp.sqrt(sizes)).astype(data.dtype)


@op_with(axes=SIZED)
def _segment_max(
    data: Operand, segment_ids: Indices, num_segments: Size, fill_value: Operand
) -> Array:
    return _extremes(jax.ops.segment_max, data, segment_ids, num_segments, fill_value)


@op_with(axes=SIZED)
def _segment_min(
    data: Operand, segment_ids: Indices, num_segments: Size, fill_value: Operand
) -> Array:
    return _extremes(jax.ops.segment_min, data, segment_ids, num_segments, fill_value)


def _extremes(
    choose: Callable[..., Array], data: Array, segment_ids: Array, count: int, fill_value: Array
) -> Array:
    segments = _Segments(data, segment_ids, count)
    check_real(data=data, fill_value=fill_value)
    check_rank(0, fill_value=fill_value)
    data, fill_value = promote(data, fill_value)
    extremes = segments.combine(choose, at_least_float32(data)).astype(data.dtype)
    return jnp.where(segments.sizes() > 0, extremes, spread(fill_value, extremes.shape))


@composite
def bincount(
    x: Indices,
    weights: Exact | None = None,
    minlength: int = 0,
    *,
    maxlength: int | None = None,
    length: Size | None = None,
) -> Array:
    """Counts how often each of 0, 1, 2, ... occurs in `x`, as int64.

    There are enough bins for the largest value, within the limits below. Values past the last bin
    are dropped.

    Args:
        weights: What each element adds to its bin, in the shape of `x`. It sets the result's dtype.
        minlength: The fewest bins.
        maxlength: The most bins. It wins over `minlength`.
        length: The exact number of bins, which wins over both. Required under `jit` and in a graph.

    Raises:
        OutOfRangeError: If a value is negative. Under `jit` it is dropped.

    Example:
        >>> F.bincount(jnp.array([1, 3, 1]), minlength=5).tolist()
        [0, 2, 0, 1, 0]
    """
    length = settle_size("length", length, lambda: _count_bins(x, minlength, maxlength))
    return _bincount(x, weights, length)


@op_with(axes=SIZED)
def _count_bins(x: Indices, minlength: int, maxlength: int | None) -> Array:
    check_integer(x=x)
    check_not_negative(minlength=minlength, maxlength=maxlength or 0)
    return jnp.clip(_past_largest(x), minlength, maxlength)


@op_with(axes=SIZED)
def _bincount(x: Indices, weights: Exact | None, length: Size) -> Array:
    check_integer(x=x)
    if weights is not None and weights.shape != x.shape:
        raise ShapeError(
            f"weights must have the shape of x, {show(x.shape)}, got {show(weights.shape)}."
        )
    check_not_negative(length=length)
    require(with_tail(x, 0) >= 0, "x holds {}, but only values of 0 or more have a bin.", x)
    weights = jnp.ones(x.shape, index_dtype()) if weights is None else countable(weights)
    return _Segments(weights, x, length).sum(at_least_float32(weights)).astype(weights.dtype)


class _Segments:
    """The checked ids of a segment op. Its methods take arrays of the shape of `data`."""

    def __init__(self, data: Array, segment_ids: Array, count: int) -> None:
        check_integer(segment_ids=segment_ids)
        if data.shape[: segment_ids.ndim] != segment_ids.shape:
            raise ShapeError(
                f"the shape of data, {show(data.shape)}, must start with that of segment_ids, "
                f"{show(segment_ids.shape)}."
            )
        check_not_negative(num_segments=count)
        self._ids = _signed(segment_ids).ravel()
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

    def sizes(self) -> Array:
        """Returns how many rows each segment has, in the shape of a result."""
        sizes = jax.ops.segment_sum(jnp.ones_like(self._ids), self._ids, self._count)
        return lax.broadcast_in_dim(sizes, (self._count, *self._row_shape), [0])


def _products(rows: Array, ids: Array, count: int) -> Array:
    """`jax.ops.segment_prod`, which has no derivative of its own."""
    ones = jnp.ones((count, *rows.shape[1:]), rows.dtype)
    return multiply(ones, (jnp.where(ids < 0, count, ids),), rows)
