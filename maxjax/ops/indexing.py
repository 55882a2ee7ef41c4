"""`x[index]` and `x[index] = value`, by NumPy's rules.

An index without arrays is a window. With arrays, the slices make a window first, and the arrays,
the masks and the ints beside them then pick points in it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import jax
import numpy as np

from maxjax._dispatch import host, mode
from maxjax._dispatch.define import call_op, named_in_errors
from maxjax._dispatch.handles import Handle, described, shape_of, storage_of, unwrapped
from maxjax._dispatch.recorder import unnamed_size
from maxjax._kit.dtypes import is_integer
from maxjax._kit.shapes import is_tensor, rebind_advice, show
from maxjax._types.dim import Dim, Length, maximum, minimum, names_in
from maxjax._types.shape import Shape
from maxjax.dtype import DType
from maxjax.errors import ArgumentError, DTypeError, OutOfRangeError, UsageError
from maxjax.ops import gathering, placement, shaping, slicing, stores
from maxjax.ops._shared.points import read_points, write_points
from maxjax.ops._shared.window import check_position, is_pair, plan_window

if TYPE_CHECKING:
    from maxjax._dispatch.overloads import Tensor

_BASIC = frozenset([int, slice, type(None), type(...)])
_WHOLE = slice(None)


def read(x: Handle, key: object) -> Handle:
    entries = _entries_with_arrays(key)
    return slicing.slice_tensor(x, key) if entries is None else cast(Handle, index(x, entries))


def write(destination: Handle, key: object, source: object) -> None:
    if (entries := _entries_with_arrays(key)) is None:
        stores.store(destination, source, key, broadcast=True)
    else:
        mode.giving_tensors(assign, destination, entries, source)


def _entries_with_arrays(key: object) -> list[object] | None:
    """Returns the parts of an index, or None if it is one of `slice_tensor`."""
    if type(key) in _BASIC or (type(key) is tuple and _BASIC.issuperset(map(type, key))):
        return None
    if isinstance(key := unwrapped(key), list):  # as in MAX, `x[[0, 1]]` is `x[0, 1]`
        is_array = bool(key) and all(isinstance(item, list | bool | np.bool_) for item in key)
        return [key] if is_array else None
    if isinstance(key, tuple) and is_pair(key) and type(key[1]) is str:
        return None
    entries = list(key) if isinstance(key, tuple) else [key]
    return entries if any(map(_picks_several, entries)) else None


def _is_sequence(entry: object) -> bool:
    return isinstance(entry, list | range) or (isinstance(entry, tuple) and not is_pair(entry))


def _picks_several(entry: object) -> bool:
    if not is_tensor(entry):
        return _is_sequence(entry)
    if isinstance(entry, Handle) and not _is_mask(entry):  # as in MAX, one element is an int
        return any(size != 1 for size in shape_of(entry))
    return bool(shape_of(entry))


def _is_mask(entry: object) -> bool:
    return is_tensor(entry) and described(entry).dtype == np.bool_


def _normalized(entry: object) -> object:
    if _is_sequence(entry):
        entry = host.from_python(entry, None, "an index")
    elif is_tensor(entry) and not isinstance(entry, Handle | jax.Array):
        entry = host.as_numpy(entry)
    if not is_tensor(entry):
        return entry
    if not (is_integer(described(entry).dtype) or (_is_mask(entry) and shape_of(entry))):
        raise DTypeError(
            "an index must hold integers, or be a bool mask of rank 1 or more, got "
            f"{described(entry).dtype}{show(shape_of(entry))}.\n"
            "Give it dtype=DType.int64 when making it, or compare it: x != 0."
        )
    return entry


class _Plan(NamedTuple):
    """An index with arrays, taken apart.

    Attributes:
        window: A slice for each axis.
        picks: The arrays, masks and ints, each under the first axis that it spans.
        position: How many of the sliced axes come before those of the points.
        layout: The kind of each part of the result: "slice", "new", or once "points".
    """

    window: tuple[object, ...]
    picks: dict[int, object]
    position: int
    layout: list[str]

    @property
    def is_whole(self) -> bool:
        return all(entry is _WHOLE for entry in self.window)

    def result_axes(self, kind: str, points_rank: int) -> list[int]:
        kinds = [x for x in self.layout for _ in range(points_rank if x == "points" else 1)]
        return [axis for axis, x in enumerate(kinds) if x == kind]


def _plan(shape: Sequence[Length], entries: Sequence[object]) -> _Plan:
    entries = list(map(_normalized, entries))
    if (gaps := sum(entry is ... for entry in entries)) > 1:
        raise ArgumentError("indices can hold only one `...`.")
    widths = (len(shape_of(x)) if _is_mask(x) else x is not None and x is not ... for x in entries)
    if (given := sum(widths)) > len(shape):
        raise OutOfRangeError(f"there are {given} indices for a tensor of rank {len(shape)}.")
    window: list[object] = []
    picks: dict[int, object] = {}
    layout: list[str] = []
    places: list[int] = []
    for place, entry in enumerate([*entries, *[...] * (not gaps)]):
        axis = len(window)
        if entry is None:
            layout.append("new")
        elif entry is ...:
            window += [_WHOLE] * (len(shape) - given)
            layout += ["slice"] * (len(shape) - given)
        elif isinstance(entry, slice | tuple):
            is_whole = isinstance(entry, slice) and entry.start is entry.stop is entry.step is None
            window.append(_WHOLE if is_whole else entry)
            layout.append("slice")
        else:
            picks[axis] = _checked_pick(entry, shape, axis)
            window += [_WHOLE] * (len(shape_of(entry)) if _is_mask(entry) else 1)
            layout += ["points"] * (not places)
            places.append(place)
    if places[-1] - places[0] >= len(places):  # picks that are apart put their axes first
        layout.remove("points")
        layout.insert(0, "points")
    return _Plan(tuple(window), picks, layout[: layout.index("points")].count("slice"), layout)


def _checked_pick(entry: object, shape: Sequence[Length], axis: int) -> object:
    if not is_tensor(entry):
        return check_position(entry, shape[axis], axis)
    own = shape_of(entry)
    if _is_mask(entry) and own != (spanned := tuple(shape[axis : axis + len(own)])):
        raise OutOfRangeError(
            f"a mask from axis {axis} on must have shape {show(spanned)}, got {show(own)}."
            + rebind_advice(*spanned, *own)
        )
    return entry


def _arrays(picks: dict[int, object]) -> dict[int, object]:
    return {axis: x for axis, x in picks.items() if is_tensor(x) and shape_of(x)}


def _coordinates(picks: dict[int, object], length: Length | None = None) -> dict[int, object]:
    """Returns an integer index for each axis. `length` is the points' last size, if it is known."""
    count = length if len(_arrays(picks)) == 1 else None
    columns = {
        axis: column
        for first, pick in picks.items()
        if _is_mask(pick)
        for axis, column in enumerate(selected(pick, count), first)
    }
    coordinates = dict(sorted((picks | columns).items()))
    counted = {axis: shape_of(x)[0] for axis, x in columns.items() if names_in(shape_of(x))}
    if not counted:
        return coordinates
    # A count that is known only in the run may turn out to be 1, or the size of the others.
    known = [shape_of(x)[-1] for axis, x in _arrays(coordinates).items() if axis not in counted]
    length = next((size for size in (length, *known) if size not in (None, 1)), None)
    length = functools.reduce(_broadcast_size, counted.values()) if length is None else length
    for axis in (axis for axis, size in counted.items() if size != length):
        shape = placement.constant(Shape([length]), DType.int64)
        coordinates[axis] = shaping.broadcast_to(coordinates[axis], shape, [length])
    return coordinates


def _broadcast_size(lhs: Length, rhs: Length) -> Length:
    return lhs if lhs == rhs else maximum(lhs, rhs) * minimum(minimum(lhs, rhs), 1)


def selected(mask: object, count: Length | None = None) -> Iterator[Tensor | np.ndarray]:
    """Returns, for each axis of a mask, the coordinates at which it is true."""
    value = described(mask)
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
        return iter(np.nonzero(np.asarray(value)))
    recorder = mode.current_recorder()
    if count is None and recorder is None and mode.current_trace() is not None:
        raise UsageError(
            "the size that a mask selects depends on the data, so it is unknown under jax.jit and "
            "the like.\nUse F.where(mask, x, fill), or F.nonzero with an int as its out_dim."
        )
    if count is None and recorder is not None:  # one name for each mask, so that results meet
        symbol = storage_of(mask).value if isinstance(mask, Handle) else object()
        count = Dim(recorder.count_names.setdefault(symbol, unnamed_size()))
    found = gathering.nonzero(mask, count)
    return (slicing.slice_tensor(found, (_WHOLE, axis)) for axis in range(len(value.shape)))


def _points_rank(coordinates: dict[int, object]) -> int:
    return max(len(shape_of(x)) if is_tensor(x) else 0 for x in coordinates.values())


@named_in_errors
def index(x: object, entries: Sequence[object]) -> object:
    plan = _plan(shape_of(x), entries)
    coordinates = _coordinates(plan.picks)
    axes, indices = list(coordinates), list(coordinates.values())
    x = x if plan.is_whole else slicing.slice_tensor(x, plan.window)
    if len(indices) == 1:  # a lookup, for which a model has kernels
        x = gathering.gather(x, indices[0], axes[0])
    else:
        x = read_points(x, indices, axes, plan.position)
    for axis in plan.result_axes("new", _points_rank(coordinates)):
        x = shaping.unsqueeze(x, axis)
    return x


@named_in_errors
def assign(destination: Handle, entries: Sequence[object], source: object) -> None:
    stores.check_destination(destination)
    plan = _plan(shape_of(destination), entries)
    from_end = len(plan.layout) - plan.layout.index("points")
    sizes = shape_of(source) if is_tensor(source) else ()
    length = sizes[-from_end] if len(sizes) >= from_end else 1
    (first, array), *others = _arrays(plan.picks).items()
    mask = array if _is_mask(array) and not others and length == 1 else None
    picks = {axis: x for axis, x in plan.picks.items() if mask is None or axis != first}
    coordinates = _coordinates(picks, length)
    axes = [*coordinates, *range(first, first + (0 if mask is None else len(shape_of(mask))))]
    added = plan.result_axes("new", _points_rank(coordinates) if mask is None else 1)
    part = destination
    if not plan.is_whole:
        part = slicing.read_window(part, *plan_window(shape_of(part), plan.window, stored=()))
    indices = list(coordinates.values())
    call_op(write_points, part, source, indices, mask, axes, plan.position, added)
    if part is not destination:
        stores.store(destination, part, plan.window)
