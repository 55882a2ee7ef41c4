"""Ops that reverse or rotate the elements along axes."""

import jax.numpy as jnp
from jax import Array

from maxjax._dispatch.define import op_with
from maxjax._kit.dtypes import index_dtype
from maxjax._kit.padding import is_padded, raveled, reshaped, true_shape, true_size
from maxjax._kit.roles import Axes, Ints, Operand
from maxjax._kit.shapes import check_axes, check_axis, is_static, show
from maxjax._kit.traits import SIZED
from maxjax.errors import ArgumentError
from maxjax.ops._shared.sharding import partitioned, splits


@op_with(axes=SIZED)
def flip(x: Operand, axis: Axes = None) -> Array:
    """Reverses the order of the elements along one axis, several, or by default all.

    Example:
        >>> F.flip(jnp.array([[1, 2], [3, 4]]), axis=1).tolist()
        [[2, 1], [4, 3]]
    """
    shape = true_shape(x)
    axes = range(x.ndim) if axis is None else check_axes(axis, x.ndim)
    for padded in (i for i in axes if is_padded(shape[i])):
        sources = true_size(shape[padded]) - 1 - jnp.arange(x.shape[padded])
        x = jnp.take(x, sources, padded, mode="clip")
    return partitioned(splits(x), jnp.flip, x, [i for i in axes if not is_padded(shape[i])])


@op_with(axes=SIZED)
def roll(x: Operand, shift: Ints, axis: Axes = None) -> Array:
    """Moves elements toward the end of an axis. Those that pass it come back in at the start.

    Args:
        shift: How many places, as an int or a dim, or one for each axis. Negative goes backward.
        axis: One axis or several. By default the elements move in row-major order.

    Example:
        >>> F.roll(jnp.array([1, 2, 3, 4]), 1).tolist()
        [4, 1, 2, 3]
    """
    if axis is None:
        return reshaped(_roll(raveled(x), shift, 0), true_shape(x))
    return _roll(x, shift, axis)


def _roll(x: Array, shift: Ints, axis: Ints) -> Array:
    shifts, axes = (given if isinstance(given, tuple) else (given,) for given in (shift, axis))
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ArgumentError(
            f"shift must be one int or one for each axis, got {show(shifts)} for {show(axes)}."
        )
    count = len(axes) if len(shifts) == 1 else len(shifts)
    shape = true_shape(x)
    for i in range(count):
        along = check_axis(axes[i % len(axes)], x.ndim)
        x = partitioned(splits(x), _rotated, x, shifts[i % len(shifts)], along, shape[along])
    return x


def _rotated(x: Array, shift: int, axis: int, size: int) -> Array:
    if is_static(shift) and is_static(size) and not is_padded(shift, size):
        return jnp.roll(x, shift % max(size, 1), axis)
    places, length = (jnp.asarray(true_size(n), index_dtype()) for n in (shift, size))
    return jnp.take(x, (jnp.arange(x.shape[axis]) - places) % length, axis, mode="clip")
