"""Matches a view against a formula.

A formula is a name, which stands for the same value wherever it occurs; a number; a list of
formulas, of which one must match; or a tuple of a term's kind and the formulas of its operands.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from maxjax._kit.shapes import is_static
from maxjax.ops._jaxpr.terms import View

Formula: TypeAlias = "str | float | list[Formula] | tuple[Formula, ...]"
Found: TypeAlias = Mapping[str, View]

COUNT = "count"  # the size of the axis that the formula's reductions are along


def match(x: View, formula: Formula, axis: int = -1) -> Iterator[Found]:
    """Yields the values of the names for each way that it matches."""
    return _match(x, formula, axis, {})


def _match(x: View, formula: Formula, axis: int, found: Found) -> Iterator[Found]:
    match formula:
        case list():
            for alternative in formula:
                yield from _match(x, alternative, axis, found)
        case float():
            yield from [found] * _is_number(x, formula)
        case str() if formula == COUNT:
            yield from [found] * (is_static(x.shape[axis]) and x.scalar == x.shape[axis])
        case str():
            yield from [{**found, formula: x}] * _are_same(found.get(formula, x), x)
        case (kind, *parts) if kind == x.term.kind and (operands := _operands(x, axis)):
            yield from _match_all(operands, parts, axis, found)
            if kind in ("add", "mul", "max"):
                yield from _match_all(operands[::-1], parts, axis, found)


def _match_all(
    views: Sequence[View], formulas: Sequence[Formula], axis: int, found: Found
) -> Iterator[Found]:
    if not views:
        yield found
        return
    for more in _match(views[0], formulas[0], axis, found):
        yield from _match_all(views[1:], formulas[1:], axis, more)


def _operands(x: View, axis: int) -> list[View]:
    if not x.term.kind.startswith("reduce_"):
        return [x.operand(position) for position in range(len(x.term.operands))]
    (source,), reduced = x.term.operands, x.term.axes
    if x.axes[axis] is not None or [source.shape[own] for own in reduced] != [x.shape[axis]]:
        return []
    axes = list(x.axes)
    axes[axis] = reduced[0]
    return [source.picked(axes, x.shape)]


def _is_number(x: View, number: float) -> bool:
    """Whether it is that number, as far as its dtype or float32 can tell."""
    value = x.scalar
    rounded = float(np.array(number).astype(x.dtype))
    return value is not None and (value == rounded or math.isclose(value, number, rel_tol=2**-23))


def _are_same(x: View, y: View) -> bool:
    """JAX casts a value again for each use."""
    are_casts = x.term.kind == y.term.kind == "cast" and x.dtype == y.dtype
    return x == y or (are_casts and _are_same(x.operand(0), y.operand(0)))
