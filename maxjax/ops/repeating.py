"""Ops that enlarge a tensor with copies of its elements, or with a constant."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._dispatch.define import composite, op_with, settle_size
from maxjax._dispatch.handles import shape_of
from maxjax._kit.checks import require
from maxjax._kit.choices import check_choice
from maxjax._kit.dtypes import check_integer, check_real, index_dtype, is_complex, is_inexact
from maxjax._kit.op import Spec
from maxjax._kit.padding import is_padded, known_as, reshaped, true_shape, true_size, with_tail
from maxjax._kit.roles import Exact, Operand, Size, Sizes
from maxjax._kit.shapes import as_size, at_most, check_axis, is_tensor, show
from maxjax._kit.sizes import check_not_negative, may_equal, with_size
from maxjax._kit.traits import SIZED
from maxjax._types.arrays import Shaped
from maxjax._types.dim import DimLike, Length
from maxjax.errors import ArgumentError, ShapeError
from maxjax.ops._shared.numbers import on_host
from maxjax.ops._shared.rereading import rereading, spread


@op_with(axes=SIZED)
def tile(x: Operand, repeats: Sizes) -> Array:
    """Lays copies of the whole of `x` end to end, `repeats[i]` of them along axis `i`.

    Example:
        >>> F.tile(jnp.array([[1, 2]]), [2, 2]).tolist()
        [[1, 2, 1, 2], [1, 2, 1, 2]]
    """
    if len(repeats) != x.ndim:
        raise ShapeError(
            f"repeats must have a count for each of the {x.ndim} axes, got {show(repeats)}."
        )
    check_not_negative(repeats=repeats)
    counts = list(repeats)
    for axis, size in enumerate(true_shape(x)):
        if is_padded(size, counts[axis]) and counts[axis] != 1:
            x = jnp.take(x, jnp.arange(size * counts[axis]) % true_size(size), axis, mode="clip")
            counts[axis] = 1
    return rereading(jnp.tile)(x, tuple(counts))


@composite
def repeat_interleave(
    x: Operand, repeats: Any, axis: int | None = None, out_dim: Size | None = None
) -> Array:
    """Repeats each element along an axis, with its copies next to it.

    Args:
        repeats: One count for all positions, or a list or integer tensor with a count for each.
        axis: None flattens `x` first.
        out_dim: Gives or names the new size of the axis. A tensor `repeats` needs it.

    Example:
        >>> F.repeat_interleave(jnp.array([7, 8, 9]), [2, 0, 1]).tolist()
        [7, 7, 9]
    """
    shape, index = _repeated_axis(shape_of(x), axis)
    if not isinstance(repeats, np.ndarray):
        repeats = on_host(repeats)
    if isinstance(repeats, list | tuple | range):
        repeats = np.array([as_size(count) for count in repeats] or np.empty(0, int))
    if isinstance(repeats, np.ndarray):
        _check_counts(repeats, shape[index])
        check_not_negative(repeats=int(repeats.min(initial=0)))
        if repeats.size != 1:
            total = int(repeats.sum())
            return _repeat_each(x, repeats, axis, _settle_total(out_dim, total))
        repeats = repeats.item()
    if not is_tensor(repeats):
        total = shape[index] * as_size(repeats)
        return _repeat_all(x, repeats, axis, _settle_total(out_dim, total))
    if out_dim is None:
        raise ArgumentError(
            "repeats is a tensor, so out_dim must give or name the new size.\n"
            'Pass, say, out_dim="total".'
        )
    size = settle_size("out_dim", out_dim, lambda: _total_count(repeats, shape[index]))
    return _repeat_each(x, repeats, axis, size)


def _settle_total(out_dim: DimLike | None, total: Length) -> Length:
    return total if out_dim is None else settle_size("out_dim", out_dim, lambda: total)


def _repeated_axis(shape: tuple[Any, ...], axis: int | None) -> tuple[tuple[Any, ...], int]:
    """Returns the shape to repeat, which is flat if there is no axis, and the axis in it."""
    if axis is None:
        return (math.prod(shape),), 0
    return shape, check_axis(axis if type(axis) is int else as_size(axis), len(shape))


def _repeat_all_rule(x: Shaped, repeats: Length, axis: int | None, out_dim: Length) -> Spec:
    shape, axis = _repeated_axis(x.shape, axis)
    check_not_negative(repeats=repeats)
    if not may_equal(out_dim, shape[axis] * repeats):
        raise ShapeError(f"out_dim is {out_dim}, but the new size is {shape[axis] * repeats}.")
    return Spec(with_size(shape, axis, out_dim), x.dtype)


@op_with(name="repeat_interleave", rule=_repeat_all_rule, axes=SIZED)
def _repeat_all(x: Operand, repeats: Size, axis: int | None, out_dim: Size) -> Array:
    _repeat_all_rule(x, repeats, axis, out_dim)
    shape, axis = _repeated_axis(true_shape(x), axis)
    blocks = (*shape[: axis + 1], repeats, *shape[axis + 1 :])
    copies = spread(jnp.expand_dims(reshaped(x, shape), axis + 1), blocks)
    return reshaped(known_as(copies, blocks), with_size(shape, axis, out_dim))


def _check_counts(repeats: Shaped, size: Length) -> None:
    check_integer(repeats=repeats)
    length = math.prod(repeats.shape)
    if len(repeats.shape) > 1 or not (length == 1 or may_equal(length, size)):
        raise ShapeError(
            f"repeats must hold one count, or one for each of the {size} positions, "
            f"got shape {show(repeats.shape)}."
        )


def _counts(repeats: Array, size: int) -> Array:
    """Returns a count for each of `size` positions."""
    _check_counts(repeats, size)
    if is_padded(size, length := math.prod(true_shape(repeats))):  # which may truly be 1
        repeats = with_tail(repeats.ravel()[jnp.arange(size) % true_size(length)], 0, shape=[size])
    require(repeats >= 0, "repeats must not be negative, but holds {}.", repeats, ShapeError)
    return jnp.broadcast_to(jnp.maximum(repeats.astype(index_dtype()), 0), (size,))


def _total_count_rule(repeats: Spec, size: Length) -> Spec:
    _check_counts(repeats, size)
    return Spec((), index_dtype())


@op_with(name="repeat_interleave", rule=_total_count_rule, axes=SIZED)
def _total_count(repeats: Exact, size: Size) -> Array:
    return _counts(repeats, size).sum()


def _repeat_each_rule(x: Shaped, repeats: Shaped, axis: int | None, out_dim: Length) -> Spec:
    shape, axis = _repeated_axis(x.shape, axis)
    _check_counts(repeats, shape[axis])
    check_not_negative(out_dim=out_dim)
    if shape[axis] == 0 and not may_equal(out_dim, 0):
        raise ShapeError(f"out_dim is {out_dim}, but there is nothing to repeat.")
    return Spec(with_size(shape, axis, out_dim), x.dtype)


@op_with(name="repeat_interleave", rule=_repeat_each_rule, axes=SIZED)
def _repeat_each(x: Operand, repeats: Exact, axis: int | None, out_dim: Size) -> Array:
    _repeat_each_rule(x, repeats, axis, out_dim)
    shape, axis = _repeated_axis(true_shape(x), axis)
    counts = _counts(repeats, shape[axis])
    total, message = counts.sum(), f"out_dim is {out_dim}, but repeats adds up to {{}}."
    require(total == true_size(out_dim), message, total, ShapeError)
    # An element's source is the number of runs of copies that end at or before it.
    ends = jnp.zeros(out_dim, counts.dtype).at[jnp.cumsum(counts)].add(1, mode="drop")
    return rereading(jnp.take)(reshaped(x, shape), jnp.cumsum(ends), axis, mode="fill")


def _pad_rule(input: Shaped, paddings: tuple[Length, ...], mode: str, value: Shaped) -> Spec:
    check_choice("mode", mode, ("constant", "reflect", "edge"))
    if len(paddings) != 2 * len(input.shape):
        raise ShapeError(
            f"paddings must hold {2 * len(input.shape)} widths, got {show(paddings)}.\n"
            "List them for every axis, the first axis first: [before0, after0, before1, ...]."
        )
    check_not_negative(paddings=paddings)
    if math.prod(value.shape) != 1:
        raise ShapeError(f"value must be a scalar, got shape {show(value.shape)}.")
    if not is_complex(input.dtype):
        check_real(value=value)
    for index, width in enumerate(paddings):
        axis, size = index // 2, input.shape[index // 2]
        if mode == "edge" and width != 0 and not at_most(1, size):
            raise ShapeError(f"axis {axis} is empty, so it has no edge to repeat.")
        if mode == "reflect" and width != 0 and not at_most(width + 1, size):
            raise ShapeError(
                f"paddings to reflect must be below the size {size} of axis {axis}, got {width}."
            )
    sides = zip(paddings[::2], input.shape, paddings[1::2], strict=True)
    return Spec(tuple(map(sum, sides)), input.dtype)


@op_with(rule=_pad_rule, axes=SIZED)
def pad(input: Operand, paddings: Sizes, mode: str = "constant", value: Operand = 0) -> Array:
    """Adds elements at both ends of each axis, and keeps the dtype.

    Args:
        paddings: `[before0, after0, before1, after1, ...]` for every axis, the first axis first.
        mode: `"constant"` adds `value`. `"edge"` repeats the border. `"reflect"` mirrors about
            the border without repeating it, so its widths must be below the size of the axis.

    Example:
        >>> F.pad(jnp.array([1, 2, 3]), [2, 1], mode="reflect").tolist()
        [3, 2, 1, 2, 3, 2]
    """
    _pad_rule(input, paddings, mode, value)
    widths = list(zip(paddings[::2], paddings[1::2], strict=True))
    value = value.reshape(()).astype(input.dtype)
    for axis, size in enumerate(true_shape(input)):
        if is_padded(*widths[axis]) or (is_padded(size) and any(widths[axis])):
            input = _pad_true_size(input, axis, size, *widths[axis], mode, value)
            widths[axis] = 0, 0
    return _padded(input, widths, mode, value)


def _pad_true_size(
    x: Array, axis: int, size: int, before: int, after: int, mode: str, value: Array
) -> Array:
    at, last = jnp.arange(before + size + after) - true_size(before), true_size(size) - 1
    sources = last - abs(last - abs(at)) if mode == "reflect" else jnp.clip(at, 0, last)
    x = jnp.take(x, sources, axis, mode="clip")
    is_inside = lax.broadcast_in_dim(at == sources, x.shape, [axis])
    return jnp.where(is_inside, x, value) if mode == "constant" else x


@rereading
def _padded(input: Array, widths: list[tuple[int, int]], mode: str, value: Array) -> Array:
    if mode == "constant":
        pad = _surround if is_inexact(input.dtype) else lax.pad
        return pad(input, value, tuple((*w, 0) for w in widths))
    for axis, (before, after) in enumerate(widths):
        if before != 0 or after != 0:
            input = _extend(input, axis, before, after, mode)
    return input


_surround = jax.custom_jvp(lax.pad, nondiff_argnums=(2,))


@_surround.defjvp
def _surround_jvp(
    widths: Sequence[tuple[int, int, int]], primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    """JAX has no gradient for the value alone, and else takes it as a difference of large sums."""
    (input, value), (input_dot, value_dot) = primals, tangents
    is_border = lax.pad(jnp.zeros_like(input, bool), True, widths)
    inner_dot = lax.pad(input_dot, jnp.zeros_like(value), widths)
    return _surround(input, value, widths), inner_dot + jnp.where(is_border, value_dot, 0)


def _extend(x: Array, axis: int, before: int, after: int, mode: str) -> Array:
    def mirrored(start: int, width: int) -> Array:
        return lax.rev(lax.slice_in_dim(x, start, start + width, axis=axis), [axis])

    def repeated(index: int, width: int) -> Array:
        border = lax.slice_in_dim(x, index, index + 1, axis=axis)
        return jnp.broadcast_to(border, with_size(x.shape, axis, width))

    last = x.shape[axis] - 1
    if mode == "reflect":
        return lax.concatenate([mirrored(1, before), x, mirrored(last - after, after)], axis)
    return lax.concatenate([repeated(0, before), x, repeated(last, after)], axis)
