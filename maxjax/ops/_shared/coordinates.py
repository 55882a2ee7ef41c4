"""Turns the indices of the gathers and scatters into checked coordinates for `x.at[...]`."""

from jax import Array, lax

from maxjax._kit.checks import checked_indices
from maxjax._kit.dtypes import check_integer, index_dtype
from maxjax._kit.padding import with_tail
from maxjax._kit.shapes import check_min_rank, is_static, show
from maxjax.errors import OutOfRangeError, ShapeError


def positions(indices: Array, shape: tuple[int, ...], axis: int) -> Array:
    """Returns indices into one axis of `shape`, checked and counted from the front."""
    check_integer(indices=indices)
    if shape[axis] == 0 and indices.size != 0:
        raise OutOfRangeError(f"indices are out of range for axis {axis}, which is empty.")
    return checked_indices(with_tail(indices, 0), shape[axis], axis)


def own_positions(shape: tuple[int, ...], axis: int) -> Array:
    """Returns the coordinate of each element of `shape` along `axis`."""
    return lax.broadcasted_iota(index_dtype(), shape, axis)


def vector_positions(indices: Array, shape: tuple[int, ...], first_axis: int = 0) -> list[Array]:
    """Splits the last axis of `indices` into positions along consecutive axes of `shape`."""
    check_integer(indices=indices)
    check_min_rank(1, indices=indices)
    depth, available = indices.shape[-1], len(shape) - first_axis
    if not is_static(depth):
        raise ShapeError("the last axis of indices sets the result's rank, so it must be static.")
    if depth > available:
        raise ShapeError(
            f"indices holds vectors of {depth} coordinates, "
            f"but input {show(shape)} has only {available} axes to index."
        )
    indices = with_tail(indices, 0)
    return [positions(indices[..., i], shape, first_axis + i) for i in range(depth)]
