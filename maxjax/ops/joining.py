"""Ops that join tensors along an axis, and cut them apart."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from maxjax._dispatch.define import composite, op_with
from maxjax._kit.dtypes import promote
from maxjax._kit.op import Spec
from maxjax._kit.padding import is_padded, take_range, true_shape, true_size
from maxjax._kit.roles import Operand, Operands, Sizes
from maxjax._kit.shapes import check_axis, is_static, show
from maxjax._kit.sizes import check_alike, check_at_least, check_not_negative, may_equal, with_size
from maxjax._kit.traits import PARALLEL, SIZED
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Dim, Length
from maxjax.errors import ShapeError, UsageError
from maxjax.ops._shared.numbers import on_host
from maxjax.ops._shared.sharding import sharded_alike


@op_with(axes=SIZED, rowwise=True)
def concat(original_vals: Operands, axis: int = 0) -> Array:
    """Joins tensors along an axis that they have, in their promoted dtype.

    Example:
        >>> F.concat([jnp.array([1, 2]), jnp.array([3])]).tolist()
        [1, 2, 3]
    """
    check_alike("original_vals", original_vals, axis)
    parts = sharded_alike(*promote(*original_vals))
    joined, start = jnp.concatenate(parts, axis), 0
    for part, operand in zip(parts, original_vals, strict=True):
        if is_padded(start):  # it moves up over the tail before it
            joined = lax.dynamic_update_slice_in_dim(
                joined, part, true_size(start), axis % part.ndim
            )
        start += true_shape(operand)[axis]
    return joined


@op_with(axes=PARALLEL, rowwise=True)
def stack(values: Operands, axis: int = 0) -> Array:
    """Joins tensors of one shape along a new axis, in their promoted dtype.

    Example:
        >>> F.stack([jnp.array([1, 2]), jnp.array([3, 4])], axis=1).tolist()
        [[1, 3], [2, 4]]
    """
    check_alike("values", values)
    return jnp.stack(sharded_alike(*promote(*values)), check_axis(axis, values[0].ndim + 1))


@composite
def split(x: Operand, split_size_or_sections: object, axis: int = 0) -> list[Array]:
    """Cuts `x` along an axis into a list of parts.

    Args:
        split_size_or_sections: The size of every part, the last being shorter if it has to be;
            the axis must then be static. Or a list of sizes that add up to the axis.

    Example:
        >>> [part.tolist() for part in F.split(jnp.arange(5), 2)]
        [[0, 1], [2, 3], [4]]
    """
    split_size_or_sections = on_host(split_size_or_sections)
    if isinstance(split_size_or_sections, int | Dim):
        return _split_by_size(x, int(split_size_or_sections), axis)
    return _split(x, split_size_or_sections, axis)


def _cut(x: Array, sizes: Sequence[Any], axis: int) -> list[Array]:
    if is_padded(*sizes, true_shape(x)[axis]):
        starts = itertools.accumulate(sizes, initial=0)
        return [take_range(x, axis, *span) for span in zip(starts, sizes, strict=False)]
    if sizes and all(map(is_static, (*sizes, x.shape[axis]))):
        return list(lax.split(x, sizes, axis))  # its gradient is one concatenation
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [lax.slice_in_dim(x, start, stop, axis=axis) for start, stop in bounds]


@op_with(name="split", axes=SIZED, rowwise=True)
def _split_by_size(x: Operand, split_size_or_sections: int, axis: int) -> list[Array]:
    axis, size = check_axis(axis, x.ndim), split_size_or_sections
    total = x.shape[axis]
    if not is_static(total):
        raise UsageError(
            f"axis {axis} is not static, so the number of parts is unknown.\n"
            "List the sizes of the parts, or use F.chunk."
        )
    check_at_least(1, split_size_or_sections=size)
    return _cut(x, [min(size, total - start) for start in range(0, total, size)], axis)


def _split_rule(x: Shaped, split_size_or_sections: tuple[Length, ...], axis: int) -> list[Spec]:
    axis, sizes = check_axis(axis, len(x.shape)), split_size_or_sections
    check_not_negative(split_size_or_sections=sizes)
    if not may_equal(sum(sizes), x.shape[axis]):
        raise ShapeError(
            f"split_size_or_sections {show(sizes)} adds up to {sum(sizes)}, "
            f"but axis {axis} has size {x.shape[axis]}.\n"
            "List the sizes of the parts, not the places to cut."
        )
    return [Spec(with_size(x.shape, axis, size), x.dtype) for size in sizes]


@op_with(rule=_split_rule, axes=SIZED, rowwise=True)
def _split(x: Operand, split_size_or_sections: Sizes, axis: int) -> list[Array]:
    _split_rule(x, split_size_or_sections, axis)
    return _cut(x, split_size_or_sections, axis % x.ndim)


def _chunk_rule(x: Shaped, chunks: int, axis: int = 0) -> list[Spec]:
    check_at_least(1, chunks=chunks)
    axis = check_axis(axis, len(x.shape) or 1)
    if len(x.shape) == 0:
        if chunks > 1:
            raise ShapeError(f"a rank-0 tensor cannot be cut into {chunks} chunks.")
        return [Spec((), x.dtype)]
    size = x.shape[axis] // chunks
    if not may_equal(size * chunks, x.shape[axis]):
        raise ShapeError(
            f"axis {axis} of size {x.shape[axis]} does not divide into {chunks} chunks.\n"
            "F.split allows a shorter last part."
        )
    return [Spec(with_size(x.shape, axis, size), x.dtype)] * chunks


@op_with(rule=_chunk_rule, axes=SIZED, rowwise=True)
def chunk(x: Operand, chunks: int, axis: int = 0) -> list[Array]:
    """Cuts `x` along an axis into a list of exactly `chunks` equal parts.

    Example:
        >>> [part.tolist() for part in F.chunk(jnp.arange(4), 2)]
        [[0, 1], [2, 3]]
    """
    parts = _chunk_rule(Spec(true_shape(x), x.dtype), chunks, axis)
    if chunks == 1:
        return [x]
    return _cut(x, [part.shape[axis] for part in parts], axis % x.ndim)
