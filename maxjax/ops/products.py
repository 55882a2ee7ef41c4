"""Products of vectors, matrices and tensors. None conjugates a complex operand."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from maxjax._dispatch.define import op_with
from maxjax._kit.dtypes import at_least_float32, promote
from maxjax._kit.padding import raveled, with_tail
from maxjax._kit.roles import Ints, Operand
from maxjax._kit.shapes import (
    broadcast_shapes,
    check_axes,
    check_min_rank,
    rebind_advice,
    show,
)
from maxjax._kit.traits import PARALLEL, SIZED
from maxjax.errors import ArgumentError, ShapeError
from maxjax.ops._shared.elementwise import aligned
from maxjax.ops._shared.reducing import countable
from maxjax.ops._shared.rereading import rereading
from maxjax.ops._tuned import row_product, vector_product


@op_with(axes=SIZED, rowwise=True)
def matmul(lhs: Operand, rhs: Operand) -> Array:
    """Multiplies matrices on the last two axes, and broadcasts the others.

    A vector is a row on the left and a column on the right, and the result lacks that axis.
    16-bit floats accumulate in float32.

    Example:
        >>> F.matmul(jnp.array([[1, 2], [3, 4]]), jnp.array([10, 1])).tolist()
        [12, 34]
    """
    check_min_rank(1, lhs=lhs, rhs=rhs)
    _check_contraction(lhs, lhs.ndim - 1, rhs, max(rhs.ndim - 2, 0))
    broadcast_shapes(**{"the batch axes of lhs": lhs.shape[:-2], "of rhs": rhs.shape[:-2]})
    lhs, rhs = promote(with_tail(lhs, 0, [-1]), with_tail(rhs, 0, [max(rhs.ndim - 2, 0)]))
    return vector_product.matmul(lhs, rhs).astype(lhs.dtype)


@op_with(axes=SIZED, rowwise=True)
def tensordot(lhs: Operand, rhs: Operand, axes: int | Sequence[Ints] = 2) -> Array:
    """Sums products over pairs of axes. The other axes of `lhs` come first, then those of `rhs`.

    Args:
        axes: A count n, which pairs the last n axes of `lhs` with the first n of `rhs`, or
            `(lhs_axes, rhs_axes)`.

    Example:
        >>> F.tensordot(jnp.array([[1, 2], [3, 4]]), jnp.array([10, 1]), ([0], [0])).tolist()
        [13, 24]
    """
    lhs_axes, rhs_axes = paired_axes(axes, lhs.ndim, rhs.ndim)
    for lhs_axis, rhs_axis in zip(lhs_axes, rhs_axes, strict=True):
        _check_contraction(lhs, lhs_axis, rhs, rhs_axis)
    lhs, rhs = with_tail(lhs, 0, lhs_axes), with_tail(rhs, 0, rhs_axes)
    return _contract_axes(lhs, rhs, lhs_axes, rhs_axes)


@row_product.by_columns
@row_product.by_view
@row_product.by_sums
def _contract_axes(
    lhs: Array, rhs: Array, lhs_axes: Sequence[int], rhs_axes: Sequence[int]
) -> Array:
    lhs, rhs = promote(lhs, rhs)
    return vector_product.tensordot(lhs, rhs, lhs_axes, rhs_axes).astype(lhs.dtype)


def paired_axes(
    axes: int | Sequence[Ints], lhs_rank: int, rhs_rank: int
) -> tuple[Sequence[int], Sequence[int]]:
    if isinstance(axes, int):
        most = min(lhs_rank, rhs_rank)
        if not 0 <= axes <= most:
            raise ShapeError(f"axes must be between 0 and {most}, the lower rank, got {axes}.")
        return tuple(range(lhs_rank - axes, lhs_rank)), tuple(range(axes))
    if not isinstance(axes, tuple) or len(axes) != 2:
        raise ArgumentError(f"axes must be a count or a pair (lhs_axes, rhs_axes), got {axes!r}.")
    lhs_axes = check_axes(axes[0], lhs_rank, "lhs axis")
    rhs_axes = check_axes(axes[1], rhs_rank, "rhs axis")
    if len(lhs_axes) != len(rhs_axes):
        raise ArgumentError(
            f"axes must list as many axes of lhs as of rhs, got {show(lhs_axes)} "
            f"and {show(rhs_axes)}."
        )
    return lhs_axes, rhs_axes


def _check_contraction(lhs: Array, lhs_axis: int, rhs: Array, rhs_axis: int) -> None:
    left, right = lhs.shape[lhs_axis], rhs.shape[rhs_axis]
    if left != right:
        raise ShapeError(
            f"axis {lhs_axis} of lhs and axis {rhs_axis} of rhs must have one size, "
            f"got {left} and {right}.{rebind_advice(left, right)}"
        )


@op_with(axes=SIZED)
def outer(lhs: Operand, rhs: Operand) -> Array:
    """Returns the matrix of `lhs[i] * rhs[j]`. Operands that are not vectors are flattened.

    Example:
        >>> F.outer(jnp.array([1, 2]), jnp.array([1, 10, 100])).tolist()
        [[1, 10, 100], [2, 20, 200]]
    """
    lhs, rhs = promote(raveled(lhs), raveled(rhs))
    return rereading(jnp.outer)(lhs, rhs)


@op_with(axes=PARALLEL)
def cross(lhs: Operand, rhs: Operand) -> Array:
    """Returns the cross products of the 3-vectors on the last axis, and broadcasts the others.

    Example:
        >>> F.cross(jnp.array([1, 0, 0]), jnp.array([0, 1, 0])).tolist()
        [0, 0, 1]
    """
    for name, x in (("lhs", lhs), ("rhs", rhs)):
        if x.shape[-1:] != (3,):
            raise ShapeError(f"the last axis of {name} must have size 3, got {show(x.shape)}.")
    lhs, rhs = map(countable, aligned(lhs=lhs, rhs=rhs))
    return jnp.cross(at_least_float32(lhs), at_least_float32(rhs)).astype(lhs.dtype)
