"""`Term` and `View`: a function's values before they are recorded.

JAX spells out every transpose and broadcast. Here those only change how a term is viewed, and other
work is done on the term as it lies. So patterns need not look past them, and few are ever recorded.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from maxjax._kit.op import Spec
from maxjax._types.dim import Length
from maxjax.ops import shaping

Shape: TypeAlias = tuple[Length, ...]
Axes: TypeAlias = tuple[int | None, ...]

_numbers = itertools.count()


class Unsupported(Exception):
    """There are no ops for a primitive with these parameters, or for a whole function."""


@dataclass(frozen=True, eq=False)
class Term:
    """An array, and the call that would make it.

    Attributes:
        kind: What patterns know it by.
        record: Takes the operands' tensors, and calls ops.
        broadcasts: Whether that broadcasts its operands itself.
        axes: Those that a reduction or a softmax is along, or the labels of a product's axes.
        number: Larger than those of the terms that it is made from.
    """

    kind: str
    shape: Shape
    dtype: np.dtype
    record: Callable[..., object] | None = None
    operands: Sequence[View] = ()
    broadcasts: bool = False
    axes: tuple[int, ...] = ()
    constant: np.ndarray | jax.Array | None = None
    number: int = field(default_factory=_numbers.__next__)

    @property
    def whole(self) -> View:
        axes = (None if size == 1 else axis for axis, size in enumerate(self.shape))
        return View(self, tuple(axes), self.shape)


class View(NamedTuple):
    """A term, transposed and broadcast.

    Attributes:
        axes: Which of the term's axes each of its own is, or None if nothing varies along it.
    """

    term: Term
    axes: Axes
    shape: Shape

    @property
    def dtype(self) -> np.dtype:
        return self.term.dtype

    @property
    def varying(self) -> list[int]:
        """Its axes that are the term's, in the order that they have there."""
        places = {own: axis for axis, own in enumerate(self.axes) if own is not None}
        return [places[own] for own in sorted(places)]

    @property
    def scalar(self) -> float | None:
        """The real number that all its elements are known to be."""
        value = self.term.constant
        is_known = value is not None and value.size == 1 and self.dtype.kind != "c"
        return np.asarray(value).item() if is_known else None

    def picked(self, order: Iterable[int | None], shape: Sequence[Length] | None = None) -> View:
        """Returns the view whose axes are these of its own. None is a new axis."""
        order = list(order)
        axes = tuple(None if axis is None else self.axes[axis] for axis in order)
        sizes = (1 if axis is None else self.shape[axis] for axis in order)
        return View(self.term, axes, tuple(sizes if shape is None else shape))

    def placed(self, places: Sequence[int], shape: Sequence[Length]) -> View:
        """Returns the view of this shape in which its own axes have these places."""
        own = {place: axis for axis, place in enumerate(places)}
        return self.picked(map(own.get, range(len(shape))), shape)

    def compact(self) -> View:
        """Returns it without its broadcast."""
        sizes = (1 if own is None else self.term.shape[own] for own in self.axes)
        return self._replace(shape=tuple(sizes))

    def operand(self, position: int) -> View:
        """Returns an operand of its term, which has the term's axes, viewed as the term is."""
        return self.term.operands[position].picked(self.axes, self.shape)


def constant(value: object, dtype: np.dtype | None = None) -> View:
    array = value if isinstance(value, jax.Array) else np.asarray(value, dtype)
    return Term("constant", array.shape, array.dtype, constant=array).whole


def call(
    function: Callable[..., object],
    result: Spec,
    *operands: View,
    kind: str = "",
    **options: object,
) -> View:
    """Returns the result of an op on operands that are laid out as they are viewed."""
    record = functools.partial(function, **options)
    return Term(kind, tuple(result.shape), result.dtype, record, operands).whole


def call_for_several(
    function: Callable[..., Sequence[object]], results: Sequence[Spec], *operands: View
) -> list[View]:
    together = call(lambda *tensors: list(function(*tensors)), Spec((), np.dtype(bool)), *operands)
    return [
        call(lambda tensors, position: tensors[position], result, together, position=position)
        for position, result in enumerate(results)
    ]


def varying_along(x: View, axes: Iterable[int]) -> View:
    """Returns a view whose term has these axes, so that it can be reduced along them."""
    if all(x.axes[axis] is not None or x.shape[axis] == 1 for axis in axes):
        return x
    return call(lambda tensor: tensor, Spec(x.shape, x.dtype), x)


def reshape(x: View, shape: Sequence[Length]) -> View:
    old, new = ([i for i, size in enumerate(sizes) if size != 1] for sizes in (x.shape, shape))
    if [x.shape[i] for i in old] == [shape[i] for i in new]:
        return x.picked(old).placed(new, shape)
    if not x.varying:
        return x.picked([None] * len(shape), shape)
    if x.term.kind == "reshape" and x.varying == old:
        return reshape(x.term.operands[0], shape)
    if x.term.constant is not None and x == x.compact():
        return constant(np.asarray(dense(x).term.constant).reshape(tuple(map(int, shape))))
    return call(shaping.reshape, Spec(tuple(shape), x.dtype), x, kind="reshape", shape=shape)


def dense(x: View) -> View:
    """Lays a constant out as it is viewed, since only then can a kernel pack it."""
    if x.term.constant is None or x != x.compact() or x == x.term.whole:
        return x
    own = [axis for axis in x.axes if axis is not None]
    array = np.moveaxis(np.asarray(x.term.constant), own, range(len(own)))
    return constant(array.reshape(tuple(map(int, x.shape))))


def merged(x: View, *groups: Sequence[int]) -> View:
    """Returns the array that has one axis for each group of the axes of `x`."""
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return reshape(x.picked(itertools.chain(*groups)), sizes)


def split(x: View, shape: Shape, *groups: Sequence[int]) -> View:
    """The inverse of `merged`."""
    places = list(itertools.chain(*groups))
    return reshape(x, [shape[axis] for axis in places]).placed(places, shape)


def pointwise(kind: str, record: Callable[..., object], dtype: np.dtype, *operands: View) -> View:
    """Returns the result of an elementwise op, in the layout of its latest operand of full size."""
    rank = max(len(x.shape) for x in operands)
    sizes: Mapping[int, Length] = {
        axis: size for x in operands for axis, size in enumerate(x.shape) if size != 1
    }
    shape = tuple(sizes.get(axis, 1) for axis in range(rank))
    views = [x.placed(range(len(x.shape)), shape) for x in operands]
    varying = sorted({axis for x in views for axis in x.varying})
    full = [x for x in views if len(x.varying) == len(varying)]
    order: Sequence[int | None] = varying
    if full:
        lead = max(full, key=lambda x: (x.term.constant is None, x.term.number))
        places = {own: axis for axis, own in enumerate(lead.axes)}
        order = list(map(places.get, range(len(lead.term.shape))))
    laid_out = [x.picked(order) for x in views]
    term = Term(kind, laid_out[0].shape, dtype, record, laid_out, broadcasts=True)
    return term.whole.picked((order.index(i) if i in varying else None for i in range(rank)), shape)


def along(
    kind: str, record: Callable[..., object], x: View, axes: Iterable[int], *, reduces: bool
) -> View:
    """Returns the result of an op that keeps the rank, and takes a tuple of axes as `axis`."""
    axes = [axis for axis in axes if x.shape[axis] != 1]
    x = varying_along(x, axes)
    own = tuple(sorted(own for axis, own in enumerate(x.axes) if axis in axes and own is not None))
    shape = tuple(1 if reduces and i in own else size for i, size in enumerate(x.term.shape))
    term = Term(kind, shape, x.dtype, functools.partial(record, axis=own), [x.term.whole], axes=own)
    order = [None if reduces and axis in axes else axis for axis in range(len(x.shape))]
    return x._replace(term=term).picked(order)
