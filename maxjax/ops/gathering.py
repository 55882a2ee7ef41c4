"""Ops that read elements at given indices, and find the indices of elements.

Negative indices count from the end. One out of range raises, except under a user's own
`jax.jit`, where it reads NaN or the dtype's fill value.
"""

import functools

import jax.numpy as jnp
from jax import Array

from maxjax._dispatch.define import composite, op_with, settle_size
from maxjax._kit.checks import require
from maxjax._kit.dtypes import index_dtype
from maxjax._kit.padding import true_shape, true_size
from maxjax._kit.roles import Indices, Operand, Size
from maxjax._kit.shapes import (
    broadcast_shapes,
    check_axis,
    check_min_rank,
    check_rank,
    rebind_advice,
    show,
)
from maxjax._kit.sizes import check_not_negative
from maxjax._kit.traits import SIZED, Mixes
from maxjax._types.arrays import Shaped
from maxjax.errors import ArgumentError, ShapeError
from maxjax.ops._shared.coordinates import own_positions, positions, vector_positions
from maxjax.ops._shared.rereading import rereading, spread
from maxjax.ops._shared.sharding import partitioned, splits, without
from maxjax.ops._tuned.gather import by_batches


def _picks_within_rows(input: Shaped, indices: Shaped, axis: int) -> bool:
    return axis % len(input.shape) > 0 or input.shape[:1] != indices.shape[:1]


@op_with(
    axes=SIZED,
    rowwise=_picks_within_rows,
    indexed_size=lambda input, indices, axis: input.shape[axis],
)
def gather(input: Operand, indices: Indices, axis: int) -> Array:
    """Picks whole slices along an axis, which the shape of `indices` replaces.

    This is NumPy's `take`. PyTorch's `gather` is `take_along_axis`.

    Raises:
        IndexError: If an index is outside `[-size, size)`.

    Example:
        >>> F.gather(jnp.array([[1, 2], [3, 4]]), [-1, 0], axis=0).tolist()
        [[3, 4], [1, 2]]
    """
    axis = check_axis(axis, input.ndim)
    indices = positions(indices, true_shape(input), axis)
    if indices.size == 0:  # jnp.take gets the shape wrong if the axis is empty too
        return jnp.zeros(input.shape[:axis] + indices.shape + input.shape[axis + 1 :], input.dtype)
    own = splits(input)
    result = [*own[:axis], *splits(indices), *own[axis + 1 :]]
    return partitioned(result, _take, input, indices, axis)


@rereading
@by_batches
def _take(x: Array, indices: Array, axis: int) -> Array:
    return jnp.take(x, indices, axis, mode="fill")


@op_with(axes=SIZED)
def gather_nd(input: Operand, indices: Indices, batch_dims: int = 0) -> Array:
    """Picks the element or slice that each vector along the last axis of `indices` points to.

    With vectors of length `k`, the shape is `indices.shape[:-1] + input.shape[batch_dims + k:]`.

    Args:
        batch_dims: The number of leading axes that both share. The vectors index those after them.

    Example:
        >>> F.gather_nd(jnp.array([[1, 2], [3, 4]]), [[0, 1], [1, 0]]).tolist()
        [2, 3]
    """
    check_min_rank(1, indices=indices)
    most = min(indices.ndim - 1, input.ndim)
    if not 0 <= batch_dims <= most:
        raise ArgumentError(f"batch_dims must be in [0, {most}], got {batch_dims}.")
    batch, index_batch = input.shape[:batch_dims], indices.shape[:batch_dims]
    if batch != index_batch:
        raise ShapeError(
            f"input and indices must have the same batch axes, got {show(batch)} "
            f"and {show(index_batch)}.{rebind_advice(*batch, *index_batch)}"
        )
    coordinates = (
        *(own_positions(indices.shape[:-1], axis) for axis in range(batch_dims)),
        *vector_positions(indices, true_shape(input), batch_dims),
    )
    if not coordinates:
        return spread(input, indices.shape[:-1] + input.shape)
    result = [*splits(indices)[:-1], *splits(input)[len(coordinates) :]]
    result[:batch_dims] = [a or b for a, b in zip(result[:batch_dims], splits(input), strict=False)]
    take = rereading(lambda x, at: x.at[at].get(mode="fill"))
    return partitioned(result, take, input, coordinates)


@op_with(axes=SIZED, indexed_size=lambda x, indices, axis: x.shape[axis])
def take_along_axis(x: Operand, indices: Indices, axis: int = -1) -> Array:
    """Picks one element along an axis for each index.

    `indices` has the rank of `x`, and their other axes broadcast.

    Example:
        >>> F.take_along_axis(jnp.array([[1, 2], [3, 4]]), [[1], [0]]).tolist()
        [[2], [3]]
    """
    axis = check_axis(axis, x.ndim)
    check_rank(x.ndim, indices=indices)
    own, given = (a.shape[:axis] + a.shape[axis + 1 :] for a in (x, indices))
    broadcast_shapes(**{"the other axes of x": own, "of indices": given})
    result = [a or b for a, b in zip(splits(indices), without(x, [axis]), strict=True)]
    take = rereading(functools.partial(jnp.take_along_axis, mode="fill"))
    return partitioned(result, take, x, positions(indices, true_shape(x), axis), axis)


@composite
def nonzero(x: Operand, out_dim: Size) -> Array:
    """Returns the coordinates of the nonzero elements in row-major order, as `[count, rank]`.

    Args:
        out_dim: The count, or a name for it. Under `jax.jit` it must be an int and is not
            checked: rows beyond it are left out, and spare rows hold the lowest integer.

    Example:
        >>> F.nonzero(jnp.array([[0, 5], [7, 0]]), "count").tolist()
        [[0, 1], [1, 0]]
    """
    return _nonzero(x, settle_size("out_dim", out_dim, lambda: _count_nonzero(x)))


@op_with(name="nonzero", id="nonzero_length", axes=Mixes(None, 0))
def _count_nonzero(x: Operand) -> Array:
    check_min_rank(1, x=x)
    return x.astype(bool).sum(dtype=index_dtype())


@op_with(axes=Mixes(None, 0))
def _nonzero(x: Operand, out_dim: Size) -> Array:
    check_min_rank(1, x=x)
    check_not_negative(out_dim=out_dim)
    dtype, found = index_dtype(), x.astype(bool).ravel()
    count = found.sum(dtype=dtype)
    message = f"out_dim is {out_dim}, but x has {{}} nonzero elements."
    require(count == true_size(out_dim), message, count, ShapeError)
    rows = jnp.where(found, jnp.cumsum(found, dtype=dtype) - 1, out_dim)
    flat = jnp.full(out_dim, -1, dtype).at[rows].set(own_positions(found.shape, 0), mode="drop")
    rest, columns = flat, []
    for size in reversed(x.shape):
        rest, column = jnp.divmod(rest, size)
        columns.append(column)
    return jnp.where(flat[:, None] < 0, jnp.iinfo(dtype).min, jnp.stack(columns[::-1], axis=1))
