"""Ops that give the same elements another shape."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._dispatch.define import call_op, composite, op_with, settle_size
from maxjax._dispatch.handles import shape_of
from maxjax._kit.checks import require
from maxjax._kit.dtypes import check_integer
from maxjax._kit.moving import rebind_error, rebinding
from maxjax._kit.op import Spec
from maxjax._kit.padding import reshaped, true_shape, true_size
from maxjax._kit.roles import Exact, Operand, Sizes
from maxjax._kit.shapes import as_size, check_axes, check_axis, is_tensor, show
from maxjax._kit.sizes import check_broadcasts_to, check_not_negative, may_equal
from maxjax._kit.traits import PARALLEL, RESHAPES, VIEW, Sized
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Dim, Length, names_in
from maxjax._types.layouts import FilterLayout
from maxjax.errors import ArgumentError, ShapeError, UsageError
from maxjax.ops._shared.numbers import on_host
from maxjax.ops._shared.rereading import spread


@composite
def reshape(x: Operand, shape: Sizes) -> Array:
    """Returns the elements of `x`, in row-major order, in another shape.

    Args:
        shape: The new sizes, of which one may be -1 to have it inferred. A 0 is a real size.
            Named sizes that cannot be proved to fit are checked when the model runs.

    Example:
        >>> F.reshape(jnp.arange(6), [-1, 3]).tolist()
        [[0, 1, 2], [3, 4, 5]]
    """
    if isinstance(shape, list | tuple) and names_in(sizes := shape_of(x)):
        # Infer -1 from the names, since it could not be inferred in a run where one of them is 0.
        shape = _new_shape(sizes, tuple(map(as_size, shape)))
    return _reshape(x, shape)


def _new_shape(old: tuple[Length, ...], shape: tuple[Length, ...]) -> tuple[Length, ...]:
    """Returns `shape`, checked against the old one and with its -1 filled in."""
    count = math.prod(old)
    given = [size for size in shape if size != -1]
    if len(shape) - len(given) > 1:
        raise ShapeError(f"shape {show(shape)} may hold only one -1.")
    if any(isinstance(size, int) and size < 0 for size in given):
        raise ShapeError(f"shape {show(shape)} may hold no negative size but -1.")
    if -1 in shape and 0 in shape:
        raise ShapeError(f"the -1 in shape {show(shape)} could be any size, since another is 0.")
    new = tuple(count // math.prod(given) if size == -1 else size for size in shape)
    if not may_equal(math.prod(new), count):
        needed = f"a multiple of {math.prod(given)}" if -1 in shape else math.prod(given)
        raise ShapeError(f"x has {count} elements, but shape {show(shape)} needs {needed}.")
    return new


@op_with(
    rule=lambda x, shape: Spec(_new_shape(x.shape, shape), x.dtype), axes=RESHAPES, rowwise=True
)
def _reshape(x: Operand, shape: Sizes) -> Array:
    return reshaped(x, _new_shape(true_shape(x), shape))


@op_with(axes=RESHAPES, rowwise=True)
def flatten(x: Operand, start_dim: int = 0, end_dim: int = -1) -> Array:
    """Merges the axes from `start_dim` to `end_dim`, both included. Rank 0 gives shape `[1]`.

    Example:
        >>> F.flatten(jnp.zeros((2, 3, 4)), 1).shape
        (2, 12)
    """
    shape = true_shape(x) or (1,)
    first = check_axis(start_dim, len(shape), "start_dim")
    last = check_axis(end_dim, len(shape), "end_dim")
    if first > last:
        raise ArgumentError(f"start_dim {start_dim} must not come after end_dim {end_dim}.")
    return reshaped(x, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


@op_with(axes=VIEW, rowwise=True)
def squeeze(x: Operand, axis: int) -> Array:
    """Removes one axis, which must have size 1.

    Example:
        >>> F.squeeze(jnp.zeros((1, 3, 1)), -1).shape
        (1, 3)
    """
    index = check_axis(axis, x.ndim)
    if x.shape[index] != 1:
        raise ShapeError(f"axis {axis} must have size 1, got {x.shape[index]}.")
    return lax.squeeze(x, [index])


@op_with(axes=VIEW, rowwise=True)
def unsqueeze(x: Operand, axis: int) -> Array:
    """Inserts an axis of size 1, which is `axis` of the result: -1 appends it.

    Example:
        >>> F.unsqueeze(jnp.zeros(3), -1).shape
        (3, 1)
    """
    return lax.expand_dims(x, [check_axis(axis, x.ndim + 1)])


@op_with(axes=VIEW, rowwise=True)
def transpose(x: Operand, axis_1: int, axis_2: int) -> Array:
    """Swaps two axes. A rank-0 tensor takes 0 and -1, and is unchanged.

    Example:
        >>> F.transpose(jnp.zeros((2, 3, 4)), 0, -1).shape
        (4, 3, 2)
    """
    first = check_axis(axis_1, x.ndim or 1, "axis_1")
    second = check_axis(axis_2, x.ndim or 1, "axis_2")
    return x if first == second else jnp.swapaxes(x, first, second)


@op_with(axes=VIEW, rowwise=True)
def permute(x: Operand, dims: Sequence[int]) -> Array:
    """Reorders the axes: axis `i` of the result is axis `dims[i]` of `x`.

    Example:
        >>> F.permute(jnp.zeros((2, 3, 4)), [2, 0, 1]).shape
        (4, 2, 3)
    """
    if not isinstance(dims, Sequence) or len(dims) != x.ndim:
        given = show(dims) if isinstance(dims, Sequence) else dims
        raise ArgumentError(f"dims must list each of the {x.ndim} axes once, got {given}.")
    return lax.transpose(x, check_axes(dims, x.ndim, "dims"))


@composite
def broadcast_to(x: Operand, shape: object, out_dims: Sizes | None = None) -> Array:
    """Repeats `x` along its axes of size 1, and along new leading axes, to fill a shape.

    Args:
        shape: The sizes, or an integer vector tensor that holds them.
        out_dims: Gives or names the sizes that a tensor `shape` holds. Otherwise it is not used.

    Example:
        >>> F.broadcast_to(jnp.array([1, 2]), [2, 2]).tolist()
        [[1, 2], [1, 2]]
    """
    if out_dims is None:
        shape = on_host(shape)
    if not is_tensor(shape):
        return _broadcast_to(x, shape)
    if out_dims is None:
        raise ArgumentError(
            "shape is a tensor, so out_dims must give or name its sizes.\n"
            'Pass, say, out_dims=["rows", 4].'
        )
    declared = _declared_sizes("out_dims", out_dims)
    if shape_of(shape) != (len(declared),):
        raise ShapeError(
            f"shape must be a vector as long as out_dims {show(declared)}, "
            f"got a tensor of shape {show(shape_of(shape))}."
        )
    sizes = _settle_sizes("out_dims", declared, partial(_size_at, shape))
    return _broadcast_to_held(x, shape, sizes)


def _broadcast(x: Operand, shape: Sizes) -> Array:
    check_not_negative(shape=shape)
    check_broadcasts_to(shape, x=x)
    return spread(x, shape)


_broadcast_to = op_with(name="broadcast_to", axes=PARALLEL, rowwise=True)(_broadcast)


@op_with(name="broadcast_to", axes=PARALLEL)
def _size_at(shape: Exact, axis: int) -> Array:
    check_integer(shape=shape)
    require(shape >= 0, "shape must not be negative, but holds {}.", shape, ShapeError)
    return shape[axis]


def _broadcast_to_held_rule(x: Spec, shape: Shaped, out_dims: tuple[Length, ...]) -> Spec:
    check_integer(shape=shape)
    # A named size on either side can be compared only when the model runs.
    facing = zip(reversed(x.shape), reversed(out_dims), strict=False)
    known = [1 if names_in(pair) else pair[0] for pair in facing][::-1]
    check_broadcasts_to(out_dims, x=Spec((*x.shape[: x.ndim - len(known)], *known), x.dtype))
    return Spec(out_dims, x.dtype)


def _in_doubt(x: Shaped, out_dims: tuple[Length, ...], **_: object) -> object:
    """Sizes that may turn out equal, or 1."""
    facing = zip(reversed(x.shape), reversed(out_dims), strict=False)
    return tuple(pair for pair in facing if pair[0] not in (1, pair[1]))


@op_with(name="broadcast_to", rule=_broadcast_to_held_rule, axes=Sized(exact=_in_doubt))
def _broadcast_to_held(x: Operand, shape: Exact, out_dims: Sizes) -> Array:
    check_integer(shape=shape)
    message = f"out_dims is {show(out_dims)}, but shape holds {{}} in place of one of them."
    require(shape == jnp.asarray(list(map(true_size, out_dims)), int), message, shape, ShapeError)
    return _broadcast(x, out_dims)


@composite
def rebind(
    x: Operand, shape: Sizes, message: str = "", layout: FilterLayout | None = None
) -> Array:
    """Returns `x` with its sizes declared anew, and checks that they hold.

    A new name is bound to the size that it stands for. What cannot be checked at the call is
    checked when the model runs.

    Args:
        message: Added to the error if a size differs.
        layout: Has no effect: a convolution takes its filter's layout as an argument.

    Example:
        >>> F.rebind(jnp.zeros((3, 2)), ["rows", 2]).shape
        (3, 2)
    """
    declared, actual = _declared_sizes("shape", shape), shape_of(x)
    if len(declared) != len(actual):
        raise rebind_error(actual, declared, message)
    return call_op(rebinding, x, _settle_sizes("shape", declared, actual.__getitem__), message)


def _declared_sizes(argument: str, given: object) -> list[Length]:
    if isinstance(given, int | np.integer | str | Dim):
        return [as_size(given)]
    if not isinstance(given, Iterable):
        raise UsageError(f"{argument} must be a sequence of sizes, got {given!r}.")
    return [as_size(size) for size in given]


def _settle_sizes(
    argument: str, declared: list[Length], measure: Callable[[int], object]
) -> list[Length]:
    """Settles each size. A name is measured at its first axis, and keeps that size."""
    settled: dict[Length, Length] = {}
    for axis, size in enumerate(declared):
        if size not in settled:
            settled[size] = settle_size(argument, size, partial(measure, axis))
    return [settled[size] for size in declared]
