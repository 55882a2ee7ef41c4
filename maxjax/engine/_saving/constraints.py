"""What a saved program assumes of its named dims, since it is traced before they have sizes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from maxjax._types.dim import Dim, _from_terms, evaluate, names_in, parse_dim
from maxjax._types.polynomial import Monomial
from maxjax.errors import ShapeError


class Constraint(NamedTuple):
    left: Dim
    relation: str  # "<=" or "=="
    right: Dim

    def check(self, sizes: Mapping[str, int]) -> None:
        left, right = evaluate(self.left, sizes), evaluate(self.right, sizes)
        if left > right or (left < right and self.relation == "=="):
            given = ", ".join(f"{n} = {sizes[n]}" for n in names_in([self.left, self.right]))
            needed = f"{self.right} >= {self.left}" if self.relation == "<=" else self
            raise ShapeError(f"the saved model needs {needed}, but its inputs have {given}.")

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


class Assumptions:
    """A growing list of constraints, and JAX's dims for the names under them."""

    def __init__(self, names: Iterable[str]) -> None:
        # The user's own names may not parse as JAX's.
        self._names = {f"dim__{number}": name for number, name in enumerate(names)}
        self._unconstrained = self._make_dims([])
        self.dims = self._unconstrained
        self.constraints = [Constraint(Dim(1), "<=", Dim(name)) for name in self.dims]

    def _make_dims(self, constraints: Sequence[str]) -> dict[str, Any]:
        scope = jax.export.SymbolicScope(constraints)
        return {
            name: jax.export.symbolic_shape(stand_in, scope=scope)[0]
            for stand_in, name in self._names.items()
        }

    def to_dim(self, size: Any) -> Dim:
        """Returns one of JAX's sizes in the user's names."""
        return parse_dim(str(size), lambda stand_in: Dim(self._names[stand_in]))

    def reworded(self, text: str, form: str = "%s") -> str:
        return re.sub(r"dim__\d+", lambda match: form % self._names[match[0]], text)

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
