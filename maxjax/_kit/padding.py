"""What an op's body can know about padding, and the means to keep it out of the results.

A padded axis is as long as its bucket size. The true entries come first, and the rest, the *tail*,
is garbage, NaN and bad indices included. Outside a padded program every function here does nothing.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TypeAlias, TypeVar, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from maxjax._kit.packed import Stored
from maxjax._types.dim import Dim, Length, StaticDim, evaluate

_T = TypeVar("_T", bound=Array)
_Shape: TypeAlias = Sequence[Length]  # a body sees no `Dim`, but shares code with its rule


def _arithmetic(apply: Callable[..., int]) -> Callable[[int, int], int]:
    def method(lhs: int, rhs: int) -> int:
        if not isinstance(rhs, int):
            return NotImplemented
        return extent(apply(int(lhs), int(rhs)), apply(_dim_of(lhs), _dim_of(rhs)))

    return method


class Extent(int):
    """A padded size. As an int it is the bucket size, and `true_size` gives that of the data.

    Arithmetic with ints keeps track of both. In a check's message it reads as the true size.
    """

    dim: Dim

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(lambda a, b: b - a)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(lambda a, b: b // a)

    def __str__(self) -> str:
        return f"{{{self.dim}}}"


def extent(bucket: int, dim: Length) -> int:
    if not isinstance(dim, Dim) or isinstance(dim, StaticDim):
        return bucket
    size = Extent(bucket)
    size.dim = dim
    return size


def _dim_of(size: Length) -> Length:
    return size.dim if isinstance(size, Extent) else size


# The traced size of each padded name, and the true shapes of the running op's arrays, by identity.
true_sizes: ContextVar[Mapping[str, Array]] = ContextVar("true_sizes")
true_shapes: ContextVar[dict[int, tuple[object, tuple[int, ...]]] | None] = ContextVar(
    "true_shapes", default=None
)


def is_padded(*sizes: object) -> bool:
    return any(isinstance(size, Extent) for size in sizes)


def true_size(size: Length | Array) -> int | Array:
    if isinstance(size, Extent):
        return evaluate(size.dim, true_sizes.get())
    return cast(int | Array, size)


def bucket_shape(shape: _Shape) -> tuple[Length, ...]:
    """Returns a shape with plain ints in place of `Extent`s, for code outside maxjax."""
    return tuple(int(size) if isinstance(size, Extent) else size for size in shape)


def true_shape(x: Stored) -> tuple[int, ...]:
    """Returns the shape, with `Extent`s, of an op's operand or of an array given to `known_as`."""
    known = true_shapes.get()
    return known[id(x)][1] if known and id(x) in known else x.shape


def known_as(x: _T, shape: _Shape) -> _T:
    if (known := true_shapes.get()) is not None:
        known[id(x)] = x, cast(tuple[int, ...], tuple(shape))  # held, so no other gets its id
    return x


def is_data(shape: _Shape, axes: Iterable[int] | None = None) -> Array | None:
    """Returns a mask that broadcasts to `shape` and is false in the tails, or None if none."""
    masks = [
        lax.broadcasted_iota(np.int32, (int(size), *[1] * (len(shape) - axis - 1)), 0)
        < true_size(size)
        for axis, size in enumerate(shape)
        if isinstance(size, Extent) and (axes is None or {axis, axis - len(shape)} & {*axes})
    ]
    return functools.reduce(operator.and_, masks) if masks else None


def with_tail(
    x: Array, fill: ArrayLike, axes: Sequence[int] | None = None, shape: _Shape | None = None
) -> Array:
    """Fills the tails of some axes, or of all. Multiplying by a mask would keep a NaN."""
    shape = true_shape(x) if shape is None else shape
    mask = is_data(shape, axes)
    return x if mask is None else known_as(jnp.where(mask, x, jnp.asarray(fill, x.dtype)), shape)


def tail_first(x: Array, axes: Iterable[int]) -> Array:
    """Moves the tails of some axes in front of the data."""
    shape = true_shape(x)
    for axis in axes:
        if is_padded(shape[axis]):
            x = jnp.roll(x, -true_size(shape[axis]), axis)
    return x


def lowest(dtype: np.dtype) -> ArrayLike:
    if jnp.issubdtype(dtype, jnp.inexact):
        return -math.inf
    return np.array(dtype != np.bool_ and np.iinfo(dtype).min, dtype)


def highest(dtype: np.dtype) -> ArrayLike:
    return math.inf if jnp.issubdtype(dtype, jnp.inexact) else np.invert(lowest(dtype))


def last_in_order(dtype: np.dtype) -> ArrayLike:
    return math.nan if jnp.issubdtype(dtype, jnp.inexact) else highest(dtype)


def fit(x: Array, shape: _Shape) -> Array:
    """Pads or crops an array to another bucket shape, and keeps its true data."""
    if true_shapes.get() is None or x.shape == tuple(shape):
        return x
    widths = [(0, int(new) - old, 0) for old, new in zip(x.shape, shape, strict=True)]
    return known_as(lax.pad(x, jnp.zeros((), x.dtype), widths), shape)


def take_range(
    x: Array, axis: int, first: int | Array, length: int, step: int | Array = 1
) -> Array:
    """Returns a slice of an axis, whose tail may reach past the axis's end.

    `lax.dynamic_slice` would shift the data to make such a slice fit.
    """
    if is_padded(length, *true_shape(x)) and type(first) is int and type(step) is int and step > 0:
        part = x[(slice(None),) * axis + (slice(first, first + int(length) * step, step),)]
        return fit(part, (*x.shape[:axis], length, *x.shape[axis + 1 :]))
    return jnp.take(x, true_size(first) + jnp.arange(length) * true_size(step), axis, mode="clip")


def reshaped(x: Array, shape: _Shape) -> Array:
    """Reshapes the true data of an array, by a gather where a tail would land inside it."""
    old = true_shape(x)
    if not is_padded(*old, *shape):
        return lax.reshape(x, cast(Sequence[int], shape))
    groups = list(_groups(old, shape))
    x = x.reshape([math.prod(map(int, before)) for before, _ in groups])
    for axis, (before, after) in enumerate(groups):
        length = math.prod(map(int, after))
        if is_padded(*before[1:], *after[1:]):
            positions = _rebased(_rebased(jnp.arange(length), after, int, true_size), before)
            x = jnp.take(x, positions, axis, mode="clip")
        else:
            x = fit(x, (*x.shape[:axis], length, *x.shape[axis + 1 :]))
    return known_as(x.reshape(tuple(map(int, shape))), shape)


def raveled(x: Array) -> Array:
    return reshaped(x, [math.prod(true_shape(x))])


def _groups(old: _Shape, new: _Shape) -> Iterator[tuple[_Shape, _Shape]]:
    """Yields the shortest runs of old and new axes that surely hold as many elements."""
    old, new = ([size for size in shape if _dim_of(size) != 1] for shape in (old, new))
    ends = {_dim_of(math.prod(new[:end])): end for end in range(1, len(new))}
    start = new_start = 0
    for end in range(1, len(old)):
        if new_end := ends.get(_dim_of(math.prod(old[:end]))):
            yield old[start:end], new[new_start:new_end]
            start, new_start = end, new_end
    yield old[start:], new[new_start:]


def _rebased(
    flat: Array,
    shape: _Shape,
    old: Callable[[Length], int | Array] = true_size,
    new: Callable[[Length], int | Array] = int,
) -> Array:
    """Turns row-major positions under one reading of a shape's sizes into those under another."""
    result, stride = jnp.zeros_like(flat), jnp.ones((), flat.dtype)
    for size in reversed(shape[1:]):
        flat, position = jnp.divmod(flat, old(size))
        result, stride = result + position * stride, stride * new(size)
    return result + flat * stride
