"""Turns an index expression into a `Window`: what to take along each axis.

Positions that are known now go into an operand, `offsets`, so that a new one compiles nothing.
"""

import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from maxjax._dispatch.define import op_with, settle_size
from maxjax._dispatch.handles import shape_of
from maxjax._kit.dtypes import check_integer, index_dtype
from maxjax._kit.padding import true_size
from maxjax._kit.records import record
from maxjax._kit.roles import Exacts, Size
from maxjax._kit.shapes import as_size, is_static, is_tensor, show
from maxjax._kit.signature import MapsSizes
from maxjax._kit.traits import SIZED
from maxjax._types.dim import Dim, Length, evaluate, limits_reached, maximum, minimum, names_in
from maxjax.errors import ArgumentError, OutOfRangeError, UsageError


@record
class From(enum.IntEnum):
    """Where the first position of a `Span` comes from."""

    START = enum.auto()  # its own `start`
    OFFSET = enum.auto()  # the next of `offsets`
    INDEX = enum.auto()  # the next tensor
    BOUNDS = enum.auto()  # the next tensors, one for each `TENSOR` in `start`


TENSOR = "tensor"
_SEVERAL = "To pick several, use F.gather, or index a Tensor by an array: x[indices]."


@record
class Span(NamedTuple):
    """`length` positions along one axis, `step` apart."""

    source: From
    start: Any  # the first position, or for BOUNDS the slice's (start, stop, step)
    length: Length
    step: Any
    declared: Length  # the size that the caller gave to the axis

    @property
    def is_well_formed(self) -> bool:
        sizes = [self.length, self.declared]
        if self.source is From.BOUNDS:
            start, stop, step = self.start
            sizes += [x for x in (start, stop, step, self.step) if x not in (None, TENSOR)]
        else:
            sizes += [self.step, *[self.start] * (self.source is From.START)]
        are_sizes = all(type(size) is int or isinstance(size, Dim) for size in sizes)
        return isinstance(self.source, From) and are_sizes and self.step not in (0, None)


@record
class Window(NamedTuple):
    spans: tuple[Span, ...]
    shape: tuple[Length, ...]  # of the result, with axes added and dropped

    @property
    def is_well_formed(self) -> bool:
        return all(isinstance(span, Span) for span in self.spans) and type(self.shape) is tuple

    def map_sizes(self, convert: MapsSizes) -> "Window":
        spans = tuple(Span(span.source, *map(convert, span[1:])) for span in self.spans)
        return Window(spans, convert(self.shape))

    def __repr__(self) -> str:
        starts = [s.start if s.source is From.START else s.source.name.lower() for s in self.spans]
        return f"{show(self.shape)} from {show(starts)}"


_Plan = tuple[Window, np.ndarray | None, list[object]]
_PLAIN = frozenset([int, type(None)])
_FARTHEST = 2**62  # no axis is this long, and sums with a bound such as `sys.maxsize` overflow


def plan_window(
    shape: Sequence[Length], indices: object, *, stored: Sequence[Length] | None = None
) -> _Plan:
    """Returns a window, its offsets and its tensors.

    `stored` is the shape of a store's source. A store refuses the bounds that a read clamps, and
    takes from `stored` the length of a slice whose bounds are tensors.
    """
    plain = _plain_entries(indices)
    if plain is None:
        return _plan(shape, indices, stored)
    return _plan_plain(tuple(shape), plain, stored is not None)


def _plain_entries(indices: Any) -> tuple[object, ...] | None:
    """Returns indices in a hashable form, if they hold nothing but ints and slices of ints."""
    entries = []
    for entry in indices if type(indices) in (tuple, list) else (indices,):
        if type(entry) is slice:
            entry = (entry.start, entry.stop, entry.step)
            if not _PLAIN.issuperset(map(type, entry)):
                return None
        elif type(entry) not in _PLAIN and entry is not ...:
            return None
        entries.append(entry)
    return tuple(entries)


@functools.lru_cache(maxsize=1024)
def _plan_plain(shape: tuple[Length, ...], entries: tuple[object, ...], is_store: bool) -> _Plan:
    indices = [slice(*entry) if type(entry) is tuple else entry for entry in entries]
    return _plan(shape, indices, () if is_store else None)


def _plan(shape: Sequence[Length], indices: object, stored: Sequence[Length] | None) -> _Plan:
    entries = _one_entry_per_axis(indices, len(shape))
    rank = sum(entry is None or isinstance(entry, slice | tuple) for entry in entries)
    spans: list[Span] = []
    result: list[Length] = []
    offsets: list[int] = []
    tensors: list[object] = []
    for entry in entries:
        if entry is None:
            if stored is not None:
                raise ArgumentError("indices cannot add an axis with None in a store.")
            result.append(1)
            continue
        axis, size = len(spans), shape[len(spans)]
        if isinstance(entry, slice | tuple):
            bounds, declared = entry if isinstance(entry, tuple) else (entry, None)
            fallback = stored[len(result)] if stored is not None and len(stored) == rank else None
            span = _plan_slice(bounds, declared, fallback, size, axis, tensors, stored is not None)
            result.append(span.declared)
        else:
            span = _plan_index(entry, size, axis, tensors)
        if span.source is From.OFFSET:
            offsets.append(span.start)
            span = Span(From.OFFSET, None, *span[2:])
        spans.append(span)
    dtype = np.int32 if max(offsets, default=0) < 2**31 else np.int64
    window = Window(tuple(spans), tuple(result))
    return window, np.array(offsets, dtype) if offsets else None, tensors


def is_pair(entry: Sequence[object]) -> bool:
    return len(entry) == 2 and isinstance(entry[0], slice)


def _one_entry_per_axis(indices: object, rank: int) -> list[object]:
    if not isinstance(indices, tuple | list) or (is_pair(indices) and type(indices[1]) is str):
        indices = (indices,)
    gaps = [position for position, entry in enumerate(indices) if entry is ...]
    if len(gaps) > 1:
        raise ArgumentError("indices can hold only one `...`.")
    given = len([entry for entry in indices if entry is not None]) - len(gaps)
    if given > rank:
        raise OutOfRangeError(f"there are {given} indices for a tensor of rank {rank}.")
    for entry in indices:
        if isinstance(entry, list) or (isinstance(entry, tuple) and not is_pair(entry)):
            raise ArgumentError(f"an index cannot be the sequence {entry!r}.\n{_SEVERAL}")
    gap = gaps[0] if gaps else len(indices)
    return [*indices[:gap], *[slice(None)] * (rank - given), *indices[gap + 1 :]]


def _position(value: Any, tensors: list[object]) -> Any:
    """Returns an index or a bound as an int or a dim, or as `TENSOR` once it is in `tensors`."""
    if value is None or type(value) is int:
        return value
    if is_tensor(value):
        if any(size != 1 for size in shape_of(value)):
            raise ArgumentError(
                f"a tensor that indexes must have one element, got shape {show(shape_of(value))}."
                f"\n{_SEVERAL}"
            )
        if not isinstance(value, np.ndarray):
            tensors.append(value)
            return TENSOR
        value = value.item()
    if isinstance(value, bool | float | str | np.bool_ | np.floating):
        raise UsageError(f"an index must be an integer, got {value!r}.")
    return as_size(value)


def _counts_from_end(position: Length) -> bool:
    """Whether a position is negative. A named one is if, like `-n`, it falls from 0 or below."""
    if isinstance(position, Dim):
        names = names_in([position])
        small, large = (evaluate(position, dict.fromkeys(names, size)) for size in (1, 2**20))
        return large < small <= 0
    return bool(position < 0)


def check_position(index: object, size: Length, axis: int) -> Length:
    """Returns an index that is no tensor as an int or a dim. It is in range, as far as is known."""
    position = _position(index, [])
    if is_static(position) and is_static(size) and not -size <= position < size:
        raise OutOfRangeError(f"index {position} is out of range for axis {axis} of size {size}.")
    return position


def _plan_index(index: object, size: Length, axis: int, tensors: list[object]) -> Span:
    position = _position(index, tensors)
    if position is TENSOR:
        return Span(From.INDEX, None, 1, 1, 1)
    check_position(position, size, axis)
    start = position + size if _counts_from_end(position) else position
    if not (is_static(position) and is_static(size)):
        return Span(From.START, as_size(start), 1, 1, 1)
    return Span(From.OFFSET, start, 1, 1, 1)


def _plan_slice(
    bounds: slice,
    declared: object,
    fallback: Length | None,
    size: Length,
    axis: int,
    tensors: list[object],
    strict: bool,
) -> Span:
    first: Length
    length: Length
    first_tensor = len(tensors)
    start, stop, step = (_position(b, tensors) for b in (bounds.start, bounds.stop, bounds.step))
    step = 1 if step is None else step
    if step == 0:
        raise ArgumentError("the step of a slice cannot be 0.")
    if len(tensors) > first_tensor:
        own = tensors[first_tensor:]
        length = settle_size(
            "the size in a (slice, size) pair",
            fallback if declared is None else declared,
            lambda: _slice_length(own, (start, stop, step), size),
        )
        return Span(From.BOUNDS, (start, stop, step), length, step, length)
    if strict and is_static(size):
        for bound in (start, stop):
            if is_static(bound) and not -size <= bound <= size:
                raise OutOfRangeError(
                    f"the bound {bound} is out of range for axis {axis} of size {size}."
                )
    if all(value is None or type(value) is int for value in (start, stop, step, size)):
        positions = range(size)[start:stop:step]
        source = From.START if start is None or not positions else From.OFFSET
        first, length = positions.start if positions else 0, len(positions)
    elif isinstance(size, Dim) and not strict and _PLAIN.issuperset(map(type, (start, stop, step))):
        source, (first, length) = From.START, _clamped_range(start, stop, step, size)
    else:
        source, (first, length) = From.START, _named_range(start, stop, step, size)
    if declared is not None:
        declared = settle_size("the size in a (slice, size) pair", declared, lambda: length)
    return Span(source, first, length, step, length if declared is None else declared)


@functools.lru_cache(maxsize=1024)
def _clamped_range(
    start: int | None, stop: int | None, step: int, whole: Dim
) -> tuple[Length, Length]:
    """Returns the first position and the length of a slice of a named axis, by NumPy's rules.

    The axis is taken not to be empty, so that `x[-1:]` has size 1, and broadcasts.
    """
    size = Dim("size")

    def edge(bound: int | None, default: Length) -> Length:
        """A slice that runs backward has its edges just after its bounds."""
        if bound is None:
            return default
        distance = abs(bound + (step < 0))
        clamped = size if distance >= _FARTHEST else minimum(size, distance)
        return size - clamped if bound < 0 else clamped

    low, high = (start, stop) if step > 0 else (stop, start)
    begin, end = edge(low, 0), edge(high, size)
    # Where the order of the edges is plain, the algebra need not prove it.
    is_ordered = low is None or high is None or ((low < 0) == (high < 0) and low <= high)
    extent = end - begin if is_ordered or begin == 0 else maximum(end - begin, 0)
    first, length = (
        as_size(evaluate(limits_reached(x, up_to=1), {"size": whole}))
        for x in (begin if step > 0 else end - 1, (extent + abs(step) - 1) // abs(step))
    )
    return (0, 0) if length == 0 else (first, length)


def _named_range(
    start: Length | None, stop: Length | None, step: Length, size: Length
) -> tuple[Length, Length]:
    """Returns a slice's first position and length, taking its bounds to be in range."""

    def position(bound: Length | None, default: Length) -> Length:
        if bound is None:
            return default
        if is_static(bound) and is_static(size):
            bound = max(-size, min(bound, size))
        return bound + size if _counts_from_end(bound) else bound

    if _counts_from_end(step):
        first = position(start, size - 1)
        length = as_size((first - position(stop, -1) - step - 1) // -step)
    else:
        first = position(start, 0)
        length = as_size((position(stop, size) - first + step - 1) // step)
    return (0, 0) if is_static(length) and length <= 0 else (as_size(first), length)


def index_scalar(tensor: Array) -> Array:
    check_integer(**{"an index": tensor})
    scalar = tensor.reshape(()).astype(index_dtype())
    # A huge unsigned index must not wrap around to a valid negative one.
    wrapped = (scalar < 0) & (tensor.dtype.kind == "u")
    return jnp.where(wrapped, jnp.iinfo(scalar.dtype).max, scalar)


def traced_range(
    start: int | Array | None, stop: int | Array | None, step: int | Array, size: int | Array
) -> tuple[Array, Array]:
    """Returns the first position and the length of a slice by NumPy's rules, on arrays."""
    forward = jnp.asarray(step > 0)
    low, high = jnp.where(forward, 0, -1), jnp.where(forward, size, size - 1)

    def position(bound: int | Array | None, default: Array) -> Array:
        if bound is None:
            return default
        bound = jnp.asarray(bound)
        return jnp.clip(jnp.where(bound < 0, bound + size, bound), low, high)

    first = position(start, jnp.where(forward, low, high))
    end = position(stop, jnp.where(forward, high, low))
    return first.astype(index_dtype()), jnp.maximum(-((first - end) // step), 0)


def fill_bounds(bounds: Sequence[Any], tensors: Iterator[Array]) -> list[Any]:
    return [index_scalar(next(tensors)) if x is TENSOR else true_size(x) for x in bounds]


@op_with(axes=SIZED)
def _slice_length(tensors: Exacts, bounds: tuple[object, ...], size: Size) -> Array:
    start, stop, step = fill_bounds(bounds, iter(tensors))
    return traced_range(start, stop, step, true_size(size))[1]
