"""Ops that return a copy of a tensor with some elements replaced, or combined with updates.

Negative indices count from the end. One out of range raises, except under a user's own
`jax.jit`, where its update is dropped.
"""

import math

import jax.numpy as jnp
from jax import Array

from maxjax._dispatch.define import composite, op_with
from maxjax._kit.checks import require
from maxjax._kit.dtypes import check_integer, common_dtype, index_dtype, is_integer, promote
from maxjax._kit.op import Spec
from maxjax._kit.padding import is_padded, raveled, true_shape, true_size, with_tail
from maxjax._kit.roles import Indices, Mask, Operand, Size
from maxjax._kit.shapes import as_size, at_most, check_axis, check_rank, rebind_advice, show
from maxjax._kit.sizes import check_broadcasts_to, with_size
from maxjax._kit.traits import SIZED
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Length
from maxjax.errors import DTypeError, ShapeError
from maxjax.ops._shared import combining as combine
from maxjax.ops._shared.coordinates import own_positions, positions, vector_positions
from maxjax.ops._shared.rereading import rereading
from maxjax.ops._shared.sharding import partitioned, splits


def _check_updates(updates: Shaped, shape: tuple[Length, ...], origin: str) -> None:
    if updates.shape != shape:
        raise ShapeError(
            f"updates must have shape {show(shape)}, {origin}, got {show(updates.shape)}."
            + (rebind_advice(*shape, *updates.shape) if len(updates.shape) == len(shape) else "")
        )


def _check_order(updates: Shaped, indices: Shaped) -> None:
    if is_integer(updates.dtype) and not is_integer(indices.dtype):
        raise DTypeError(
            f"indices must hold integers, got {indices.dtype}.\n"
            "The arguments may be swapped: updates come before indices."
        )


def _scatter_rule(input: Shaped, updates: Shaped, indices: Shaped, axis: int) -> Spec:
    axis = check_axis(axis, len(input.shape))
    _check_order(updates, indices)
    check_integer(indices=indices)
    check_rank(len(input.shape), indices=indices)
    _check_updates(updates, indices.shape, "that of indices")
    for other, (size, limit) in enumerate(zip(indices.shape, input.shape, strict=True)):
        if other != axis and not at_most(size, limit):
            raise ShapeError(
                f"indices may be larger than input only along axis {axis}, "
                f"but axis {other} has size {size} against {limit}."
            )
    return Spec(input.shape, common_dtype(input, updates))


def _targets(indices: Array, input: Array, axis: int) -> Array:
    """Returns checked positions, with those of a tail out of range, where they are dropped."""
    at = positions(indices, true_shape(input), axis)
    return with_tail(at, input.shape[axis], shape=true_shape(indices))


def _scatter(how: combine.How, input: Array, updates: Array, indices: Array, axis: int) -> Array:
    _scatter_rule(input, updates, indices, axis)
    coordinates = [own_positions(indices.shape, other) for other in range(input.ndim)]
    coordinates[axis] = _targets(indices, input, axis % input.ndim)
    input, updates = promote(input, updates)
    return combine.into(how, input, tuple(coordinates), updates)


def _scatter_nd(how: combine.How, input: Array, updates: Array, indices: Array) -> Array:
    _check_order(updates, indices)
    coordinates = vector_positions(indices, true_shape(input))
    points = true_shape(indices)[:-1]
    shape = indices.shape[:-1] + input.shape[len(coordinates) :]
    _check_updates(updates, shape, "one slice of input for each vector of indices")
    input, updates = promote(input, updates)
    if not coordinates:  # an empty vector points to the whole input
        zeros = with_tail(jnp.zeros(indices.shape[:-1], index_dtype()), 1, shape=points)
        return combine.into(how, input[None], (zeros,), updates)[0]
    coordinates[0] = with_tail(coordinates[0], input.shape[0], shape=points)
    return combine.into(how, input, tuple(coordinates), updates)


@op_with(rule=_scatter_rule, axes=SIZED)
def scatter(input: Operand, updates: Operand, indices: Indices, axis: int = -1) -> Array:
    """Writes each update at its own position, with the coordinate on `axis` taken from `indices`.

    All three have one rank. `updates` and `indices` have one shape, which may be smaller than
    that of `input`. The dtypes promote. Of updates to one position, any may win.

    Example:
        >>> F.scatter(jnp.array([1, 2, 3]), jnp.array([8, 9]), [-1, 0]).tolist()
        [9, 2, 8]
    """
    return _scatter(combine.replace, input, updates, indices, axis)


@op_with(rule=_scatter_rule, axes=SIZED)
def scatter_add(input: Operand, updates: Operand, indices: Indices, axis: int = -1) -> Array:
    """Like `scatter`, but adds every update to what is there.

    Example:
        >>> F.scatter_add(jnp.array([1, 2, 3]), jnp.array([2, 9]), [2, 2]).tolist()
        [1, 2, 14]
    """
    return _scatter(combine.add, input, updates, indices, axis)


@op_with(rule=_scatter_rule, axes=SIZED)
def scatter_mul(input: Operand, updates: Operand, indices: Indices, axis: int = -1) -> Array:
    """Like `scatter`, but multiplies what is there by every update.

    Example:
        >>> F.scatter_mul(jnp.array([1, 2, 3]), jnp.array([2, 9]), [2, 2]).tolist()
        [1, 2, 54]
    """
    return _scatter(combine.multiply, input, updates, indices, axis)


@op_with(rule=_scatter_rule, axes=SIZED)
def scatter_max(input: Operand, updates: Operand, indices: Indices, axis: int = -1) -> Array:
    """Like `scatter`, but keeps the largest of what is there and its updates.

    Example:
        >>> F.scatter_max(jnp.array([1, 2, 3]), jnp.array([2, 9]), [2, 2]).tolist()
        [1, 2, 9]
    """
    return _scatter(combine.maximum, input, updates, indices, axis)


@op_with(rule=_scatter_rule, axes=SIZED)
def scatter_min(input: Operand, updates: Operand, indices: Indices, axis: int = -1) -> Array:
    """Like `scatter`, but keeps the smallest of what is there and its updates.

    Example:
        >>> F.scatter_min(jnp.array([1, 2, 3]), jnp.array([2, 9]), [2, 2]).tolist()
        [1, 2, 2]
    """
    return _scatter(combine.minimum, input, updates, indices, axis)


@op_with(axes=SIZED)
def scatter_nd(input: Operand, updates: Operand, indices: Indices) -> Array:
    """Overwrites the element or slice that each vector along the last axis of `indices` points to.

    With vectors of length `k`, `updates` has shape `indices.shape[:-1] + input.shape[k:]`.
    The dtypes promote. Of updates to one position, any may win.

    Example:
        >>> F.scatter_nd(jnp.array([[1, 2], [3, 4]]), jnp.array([9]), [[1, 0]]).tolist()
        [[1, 2], [9, 4]]
    """
    return _scatter_nd(combine.replace, input, updates, indices)


@op_with(axes=SIZED)
def scatter_nd_add(input: Operand, updates: Operand, indices: Indices) -> Array:
    """Like `scatter_nd`, but adds every update to what is there.

    Example:
        >>> F.scatter_nd_add(jnp.array([1, 2, 3]), jnp.array([2, 9]), [[2], [2]]).tolist()
        [1, 2, 14]
    """
    return _scatter_nd(combine.add, input, updates, indices)


@op_with(axes=SIZED)
def scatter_nd_mul(input: Operand, updates: Operand, indices: Indices) -> Array:
    """Like `scatter_nd`, but multiplies what is there by every update.

    Example:
        >>> F.scatter_nd_mul(jnp.array([1, 2, 3]), jnp.array([2, 9]), [[2], [2]]).tolist()
        [1, 2, 54]
    """
    return _scatter_nd(combine.multiply, input, updates, indices)


@op_with(axes=SIZED)
def scatter_nd_max(input: Operand, updates: Operand, indices: Indices) -> Array:
    """Like `scatter_nd`, but keeps the largest of what is there and its updates.

    Example:
        >>> F.scatter_nd_max(jnp.array([1, 2, 3]), jnp.array([2, 9]), [[2], [2]]).tolist()
        [1, 2, 9]
    """
    return _scatter_nd(combine.maximum, input, updates, indices)


@op_with(axes=SIZED)
def scatter_nd_min(input: Operand, updates: Operand, indices: Indices) -> Array:
    """Like `scatter_nd`, but keeps the smallest of what is there and its updates.

    Example:
        >>> F.scatter_nd_min(jnp.array([1, 2, 3]), jnp.array([2, 9]), [[2], [2]]).tolist()
        [1, 2, 2]
    """
    return _scatter_nd(combine.minimum, input, updates, indices)


@op_with(axes=SIZED)
def index_add(input: Operand, updates: Operand, indices: Indices, axis: int = 0) -> Array:
    """Adds slice `i` of `updates` to slice `indices[i]` of `input` along an axis, repeats included.

    `indices` has rank 1, and `updates` the dtype of `input`.

    Example:
        >>> F.index_add(jnp.array([[1, 2], [3, 4]]), jnp.array([[10, 20]]), [1]).tolist()
        [[1, 2], [13, 24]]
    """
    axis = check_axis(axis, input.ndim)
    check_rank(1, indices=indices)
    shape = with_size(input.shape, axis, indices.shape[0])
    _check_updates(updates, shape, "one slice of input for each index")
    if updates.dtype != input.dtype:
        raise DTypeError(
            f"updates must be {input.dtype} like input, got {updates.dtype}.\nUse F.cast."
        )
    coordinates: combine.Coordinates = (*[slice(None)] * axis, _targets(indices, input, axis))
    return combine.into(combine.add, input, coordinates, updates)


@composite
def masked_scatter(input: Operand, mask: Mask, updates: Operand, out_dim: Size) -> Array:
    """Fills the positions where `mask` is nonzero, in row-major order, from flattened `updates`.

    Args:
        mask: Broadcasts to `input`.
        updates: At least one for each position, the rest being ignored; or one for them all.
        out_dim: The number of positions, or a name for it. It has no effect.

    Example:
        >>> F.masked_scatter(jnp.array([1, 2, 3]), [1, 0, 1], jnp.array([8, 9]), "n").tolist()
        [8, 2, 9]
    """
    if out_dim is not None:
        as_size(out_dim)  # refuses what is no size
    return _masked_scatter(input, mask, updates)


@op_with(axes=SIZED)
def _masked_scatter(input: Operand, mask: Mask, updates: Operand) -> Array:
    check_broadcasts_to(input.shape, mask=mask)
    selected = jnp.broadcast_to(mask.astype(bool), input.shape)
    selected = with_tail(selected, False, shape=true_shape(input))
    count, size = selected.sum(dtype=index_dtype()), math.prod(true_shape(updates))
    input, updates = promote(input, raveled(updates) if is_padded(size) else updates)
    is_single = jnp.asarray(true_size(size)) == 1
    message = f"mask selects {{}} positions, but updates has only {size} elements."
    require(is_single | (count <= true_size(size)), message, count, ShapeError)
    if updates.size == 0:
        return input
    return partitioned(splits(input), _fill_selected, input, selected, updates, is_single)


def _fill_selected(input: Array, selected: Array, updates: Array, is_single: Array) -> Array:
    sources = jnp.cumsum(selected, dtype=index_dtype()).reshape(input.shape) - 1
    values = rereading(jnp.take)(updates.ravel(), jnp.where(is_single, 0, sources), mode="fill")
    return jnp.where(selected, values, input)
