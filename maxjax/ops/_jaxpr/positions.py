"""`lax.gather` and `lax.scatter` as ops. A bad index is clamped, filled or dropped, and no error.

XLA would clamp a window to the padded array. So where something is padded, each element's position
is worked out here from the true sizes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.choices import check_choice
from maxjax._kit.dtypes import index_dtype
from maxjax._kit.op import Op, Spec
from maxjax._kit.padding import bucket_shape, is_data, is_padded, true_shape, true_size
from maxjax._kit.roles import Exact, Sizes
from maxjax._kit.shapes import at_most, show
from maxjax._kit.traits import SIZED
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Length
from maxjax.errors import ShapeError

_Numbers: TypeAlias = tuple[tuple[int, ...], ...]
_SCATTERS: dict[str, Callable[..., Array]] = {
    "set": lax.scatter,
    "add": lax.scatter_add,
    "sub": lax.scatter_sub,
    "mul": lax.scatter_mul,
    "min": lax.scatter_min,
    "max": lax.scatter_max,
}


class _Axes(NamedTuple):
    """The dimension numbers of either primitive. The *pieces* are its result, or its updates."""

    in_pieces: tuple[int, ...]  # the axes of the pieces that lie along a window
    dropped: tuple[int, ...]  # the axes of x along which a window is one element, and has no axis
    indexed: tuple[int, ...]  # the axes of x that the indices give a start for
    batched: tuple[int, ...]  # the axes of x that go with those in `batched_indices`
    batched_indices: tuple[int, ...]

    def windows(self, rank: int) -> dict[int, int]:
        """Returns the axis of the pieces for each axis of x that has one."""
        own = (axis for axis in range(rank) if axis not in (*self.dropped, *self.batched))
        return dict(zip(own, self.in_pieces, strict=True))


class _Positions(NamedTuple):
    """Where the elements of the pieces are, but along the axes that a window covers whole.

    Attributes:
        coordinates: For each axis of x in `axes`. They broadcast to the pieces' `leading` axes.
        is_inside: Whether an element's window lies within x without being moved.
    """

    axes: list[int]
    leading: list[int]
    coordinates: list[Array]
    is_inside: Array


def _positions(x: Array, indices: Array, axes: _Axes, pieces: Sequence[Length]) -> _Positions:
    shape, windows = true_shape(x), axes.windows(x.ndim)
    parts = {axis: own for axis, own in windows.items() if str(pieces[own]) != str(shape[axis])}
    rows = [axis for axis in range(len(pieces)) if axis not in axes.in_pieces]
    leading = [*rows, *parts.values()]
    indices = jnp.expand_dims(indices.astype(index_dtype()), range(len(rows), len(leading)))

    def count(axis: int) -> Array:
        sizes = [int(pieces[own]) if i == axis else 1 for i, own in enumerate(leading)]
        return lax.broadcasted_iota(indices.dtype, sizes, axis)

    starts = dict(zip(axes.batched, map(count, axes.batched_indices), strict=True))
    is_inside = jnp.ones(indices.shape[:-1], bool)
    for position, axis in enumerate(axes.indexed):
        last = true_size(shape[axis]) - (true_size(pieces[windows[axis]]) if axis in windows else 1)
        starts[axis] = jnp.clip(indices[..., position], 0, last)
        is_inside &= starts[axis] == indices[..., position]
    chosen = [axis for axis in range(x.ndim) if axis in parts or axis not in windows]
    offsets = {axis: count(leading.index(own)) for axis, own in parts.items()}
    zero = jnp.zeros_like(is_inside, indices.dtype)
    coordinates = [starts.get(axis, zero) + offsets.get(axis, 0) for axis in chosen]
    return _Positions(chosen, leading, coordinates, is_inside)


def _check_fit(x: Shaped, sizes: Sequence[Length]) -> None:
    if not all(map(at_most, sizes, x.shape)):
        raise ShapeError(f"a window of shape {show(sizes)} does not fit {show(x.shape)}.")


def _gathered_type(
    x: Shaped, indices: Shaped, fill: object, numbers: _Numbers, sizes: Sequence[Length], *_: object
) -> Spec:
    _check_fit(x, sizes)
    windows = {own: sizes[axis] for axis, own in _Axes(*numbers).windows(len(x.shape)).items()}
    rows, rank = iter(indices.shape), len(indices.shape) - 1 + len(windows)
    return Spec(tuple(windows[i] if i in windows else next(rows) for i in range(rank)), x.dtype)


def _gather(
    x: Exact, indices: Exact, fill: Exact | None, numbers: _Numbers, sizes: Sizes, is_trusted: bool
) -> Array:
    """Without a `fill`, a window is moved until it lies within `x`.

    If the indices are trusted that is left to XLA, and a moved window then has no derivative.
    """
    axes = _Axes(*numbers)
    whole, rows = (Spec(true_shape(y), y.dtype) for y in (x, indices))
    shape = _gathered_type(whole, rows, fill, axes, sizes).shape
    if fill is None and not is_padded(*true_shape(x), *sizes):
        mode = "promise_in_bounds" if is_trusted else "clip"
        return lax.gather(x, indices, lax.GatherDimensionNumbers(*axes), sizes, mode=mode)
    found = _positions(x, indices, axes, shape)
    front = jnp.moveaxis(x, found.axes, range(len(found.axes)))[None]
    first = jnp.zeros_like(found.is_inside, jnp.int32)  # so that there is always an index
    pieces = front.at[first, *found.coordinates].get(mode="clip", wrap_negative_indices=False)
    if fill is not None:
        is_inside = jnp.expand_dims(found.is_inside, range(len(found.leading), pieces.ndim))
        pieces = jnp.where(is_inside, pieces, fill)
    return jnp.moveaxis(pieces, range(len(found.leading)), found.leading)


def _scattered_type(
    x: Shaped, indices: Shaped, updates: Shaped, numbers: _Numbers, *_: object
) -> Spec:
    windows = _Axes(*numbers).windows(len(x.shape))
    _check_fit(x, [updates.shape[windows[i]] if i in windows else 0 for i in range(len(x.shape))])
    return Spec(x.shape, x.dtype)


def _scatter(
    x: Exact,
    indices: Exact,
    updates: Exact,
    numbers: _Numbers,
    how: str,
    clamps: bool,
    are_distinct: bool,
) -> Array:
    """Unless it `clamps`, a window that does not lie within `x` is dropped."""
    check_choice("how", how, tuple(_SCATTERS))
    axes, shape = _Axes(*numbers), true_shape(updates)
    if not is_padded(*true_shape(x), *shape):
        options = {"mode": "clip" if clamps else "drop", "unique_indices": are_distinct}
        return _SCATTERS[how](x, indices, updates, lax.ScatterDimensionNumbers(*axes), **options)
    found = _positions(x, indices, axes, shape)
    sizes = [shape[axis] for axis in found.leading]
    is_kept = jnp.broadcast_to(clamps | found.is_inside, bucket_shape(sizes))
    is_kept &= True if (is_true := is_data(sizes)) is None else is_true
    front = jnp.moveaxis(x, found.axes, range(len(found.axes)))[None]
    # An element that is not kept goes past the end of the new first axis.
    corners = jnp.stack(jnp.broadcast_arrays(jnp.where(is_kept, 0, 1), *found.coordinates), -1)
    pieces = jnp.moveaxis(updates, found.leading, range(len(sizes)))
    given = tuple(range(corners.shape[-1]))
    own = lax.ScatterDimensionNumbers(tuple(range(len(sizes), pieces.ndim)), given, given)
    result = _SCATTERS[how](front, corners, pieces, own, mode="drop")[0]
    return jnp.moveaxis(result, range(len(found.axes)), found.axes)


def _picks_within_rows(x: Shaped, indices: Shaped, numbers: _Numbers, **_: object) -> bool:
    """Whether the result's first axis is that of the indices, and `x` is a table without one."""
    return x.shape[:1] != indices.shape[:1] and len(indices.shape) > 1 and 0 not in numbers[0]


GATHER = Op(_gather, "gather", _gathered_type, SIZED, _picks_within_rows, id="lax_gather")
SCATTER = Op(_scatter, "scatter", _scattered_type, SIZED, id="lax_scatter")
