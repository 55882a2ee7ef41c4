"""Reads JAX's symbolic sizes as `Dim`s, and keeps the conditions under which a trace is right."""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import cast

import jax

from maxjax._kit.constraints import Constraint
from maxjax._kit.shapes import as_size, is_static
from maxjax._kit.stand_ins import StandIns
from maxjax._types.dim import Dim, Length, evaluate, names_in

# Where a function can be traced on either side of a limit, these sizes pick the side.
TYPICAL, LARGE = 64, 2**20


class TraceSizes:
    """The sizes of one trace.

    Attributes:
        conditions: What the true sizes must meet, in the order that it was found.
    """

    def __init__(self, stand_ins: StandIns) -> None:
        self.stand_ins = stand_ins
        self.conditions: dict[Constraint, None] = {}
        self._known: dict[str, Length] = {}

    def read(self, size: object) -> Length:
        """Takes the side of each `max` that large sizes take, as the ops' own formulas do."""
        if is_static(size):
            return int(size)
        if (text := str(size)) not in self._known:
            simpler = text
            while call := next(calls_in(simpler, "max"), None):
                small, large = sorted(call[1:], key=lambda x: at(self.stand_ins.to_dim(x), LARGE))
                self.require(*map(self.stand_ins.to_dim, (small, large)))
                simpler = simpler.replace(call[0], f"({large})")
            self._known[text] = as_size(self.stand_ins.to_dim(simpler))
        return self._known[text]

    def require(self, small: Length, large: Length) -> None:
        if condition := as_bound(Dim(small), Dim(large)):
            self.conditions[condition] = None

    def require_unequal(self, lhs: Length, rhs: Length) -> None:
        if names_in([lhs - rhs]):
            self.conditions[Constraint(Dim(lhs), "!=", Dim(rhs))] = None

    def tightest(self) -> list[Constraint]:
        """Returns the conditions without the bounds that others imply."""
        by_sides: dict[object, Constraint] = {}
        for x in sorted(self.conditions, key=lambda x: at(x.left - x.right, 1)):
            sides = tuple(side if names_in([side]) else None for side in (x.left, x.right))
            by_sides[sides if x.relation == "<=" else x] = x
        return list(by_sides.values())


def is_symbolic(x: object) -> bool:
    """Whether it is one of JAX's dims."""
    return jax.export.is_symbolic_dim(cast(int, x))


def at(size: Length, each: int) -> int:
    """Returns a size's value where all names have one value."""
    return cast(int, evaluate(size, defaultdict(lambda: each)))


def as_bound(small: Dim, large: Dim) -> Constraint | None:
    """Returns `small <= large`, if possible as a limit on a name, or None if it always holds."""
    slack, given = large - small, Constraint(small, "<=", large)
    if len(names := names_in([slack])) != 1:
        return given if names or int(slack) < 0 else None
    name, at_last = Dim(names[0]), at(slack, LARGE) >= 0

    def is_past(size: int) -> bool:
        return (at(slack, size) >= 0) == at_last

    try:
        limit = bisect.bisect(range(LARGE), False, key=is_past)
    except ZeroDivisionError:
        return given
    nearby = {*range(TYPICAL), *range(max(limit - TYPICAL, 0), limit + TYPICAL)}
    if "min" in str(slack) or not _is_monotone(slack, nearby):
        return given
    if at_last:
        return Constraint(Dim(limit), "<=", name) if limit else None
    return Constraint(name, "<=", Dim(limit - 1))


def _is_monotone(size: Dim, points: set[int]) -> bool:
    """A remainder is not. It shows as a quotient whose sign is not that of the other terms."""
    values = [at(size, point) for point in sorted(points)]
    is_periodic = "//" in str(size) and len({c > 0 for factors, c in size._terms if factors}) > 1
    return not is_periodic and values in (sorted(values), sorted(values, reverse=True))


def calls_in(text: str, function: str) -> Iterator[tuple[str, str, str]]:
    """Yields each call of `min` or `max` in JAX's text, the last first, and its two arguments."""
    for match in reversed(list(re.finditer(rf"\b(?:{function})\(", text))):
        depth, comma = 0, 0
        for position in range(match.end(), len(text)):
            depth += {"(": 1, ")": -1}.get(text[position], 0)
            comma = position if text[position] == "," and depth == 0 else comma
            if depth < 0:
                if comma and "dim__" in (whole := text[match.start() : position + 1]):
                    yield (
                        whole,
                        text[match.end() : comma].strip(),
                        text[comma + 1 : position].strip(),
                    )
                break
