"""What a trace assumes of named dims, since it is made before they have sizes."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax

from maxjax._kit.stand_ins import StandIns, symbolic
from maxjax._types.dim import Dim, Length, _from_terms, evaluate, names_in
from maxjax._types.polynomial import Monomial
from maxjax.errors import ShapeError

_RELATIONS = {"<=": operator.le, "==": operator.eq, "!=": operator.ne}


class Constraint(NamedTuple):
    left: Dim
    relation: str  # "<=", "==" or "!="
    right: Dim

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return bool(_RELATIONS[self.relation](*(evaluate(x, sizes) for x in self[::2])))

    def check(self, sizes: Mapping[str, int]) -> None:
        if not self.holds(sizes):
            given = ", ".join(f"{n} = {sizes[n]}" for n in names_in([self.left, self.right]))
            raise ShapeError(
                f"the saved model needs {self.spelled()}, but its inputs have {given}."
            )

    def spelled(self) -> str:
        """Puts a name first, as people do."""
        is_turned = self.relation == "<=" and names_in([self.right])
        return f"{self.right} >= {self.left}" if is_turned else str(self)

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


class Assumptions:
    """A growing list of constraints, and JAX's dims for the names under them."""

    def __init__(self, names: Iterable[str]) -> None:
        self.stand_ins = StandIns(map(Dim, names))
        self._unconstrained = self._make_dims([])
        self.dims = self._unconstrained
        self.constraints = [Constraint(Dim(1), "<=", Dim(name)) for name in self.dims]

    def _make_dims(self, constraints: Sequence[str]) -> dict[str, Length]:
        dims = symbolic(list(self.stand_ins), constraints)
        return dict(zip(map(str, self.stand_ins.values()), dims, strict=True))

    def assume(self, small: Dim, large: Dim) -> bool:
        """Adds `small <= large`, and returns whether that is news."""
        constraint = Constraint(small, "<=", large)
        if self._is_known(small, large) or constraint in self.constraints:
            return False
        # JAX does not conclude from two inequalities that sizes are the same.
        if self._is_known(large, small):
            constraint = constraint._replace(relation="==")
            if constraint in self.constraints:
                return False
        self.constraints.append(constraint)
        self.dims = self._make_dims(list(map(self._in_jax_terms, self.constraints)))
        return True

    def _is_known(self, small: Dim, large: Dim) -> bool:
        try:
            return bool(evaluate(large - small, self.dims) >= 0)
        except jax.errors.InconclusiveDimensionOperation:
            return False

    def _in_jax_terms(self, constraint: Constraint) -> str:
        left, relation, right = constraint
        if relation == "==":
            # JAX reads an equation as a rule that rewrites its left side, which must be one term.
            difference = left - right
            term = max(difference._terms, key=_complexity)
            sign, left = (1 if term[1] > 0 else -1), _from_terms((term,))
            left, right = sign * left, sign * (left - difference)
        left, right = (evaluate(side, self._unconstrained) for side in (left, right))
        return f"{left} {relation} {right}"


def _complexity(term: tuple[Monomial, int]) -> tuple[int, ...]:
    """Orders terms so that rewriting the greatest ends: quotients, then products, then names."""
    factors, coefficient = term
    return sum(not isinstance(f, str) for f in factors), len(factors), -abs(coefficient)
