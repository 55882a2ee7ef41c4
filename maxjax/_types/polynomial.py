"""Integer polynomials with floor division and `min`, in a canonical form: the algebra of `Dim`."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


class Quotient(NamedTuple):
    """A floor division that does not simplify."""

    numerator: Polynomial
    denominator: Polynomial


@dataclass(frozen=True)  # as a named tuple it would equal the quotient of the same parts
class Minimum:
    """The lesser of two sums that have no term in common, and no negative one.

    A constant is on the right.
    """

    left: Polynomial
    right: Polynomial

    def __iter__(self) -> Iterator[Polynomial]:
        return iter((self.left, self.right))


Factor = str | Quotient | Minimum
Monomial = tuple[Factor, ...]
# Terms with nonzero coefficients, the highest degree first and so the constant last.
Polynomial = tuple[tuple[Monomial, int], ...]


def constant(value: int) -> Polynomial:
    return (((), value),) if value else ()


def variable(factor: Factor) -> Polynomial:
    return (((factor,), 1),)


def as_constant(p: Polynomial) -> int | None:
    if not p:
        return 0
    return None if p[0][0] else p[0][1]


def as_factor(p: Polynomial) -> Factor | None:
    """Returns the name, quotient or minimum that `p` is, if it is nothing more."""
    if len(p) == 1 and len(p[0][0]) == 1 and p[0][1] == 1:
        return p[0][0][0]
    return None


def _collect(terms: Iterable[tuple[Iterable[Factor], int]]) -> Polynomial:
    totals: Counter[Monomial] = Counter()
    for factors, coefficient in terms:
        totals[tuple(sorted(factors, key=repr))] += coefficient
    nonzero = [term for term in totals.items() if term[1]]
    return tuple(sorted(nonzero, key=lambda term: (-len(term[0]), list(map(repr, term[0])))))


def add(p: Polynomial, q: Polynomial) -> Polynomial:
    return _collect(p + q)


def subtract(p: Polynomial, q: Polynomial) -> Polynomial:
    return _collect(p + tuple((m, -c) for m, c in q))


def multiply(p: Polynomial, q: Polynomial) -> Polynomial:
    return _collect((m + n, c * d) for m, c in p for n, d in q)


def floor_divide(p: Polynomial, q: Polynomial) -> Polynomial:
    divisor = as_constant(q)
    if divisor is not None:
        return _divide_by_constant(p, divisor)
    exact = _divide_exactly(p, q)
    return variable(Quotient(p, q)) if exact is None else exact


def modulo(p: Polynomial, q: Polynomial) -> Polynomial:
    return subtract(p, multiply(q, floor_divide(p, q)))


def _divide_by_constant(p: Polynomial, divisor: int) -> Polynomial:
    if divisor == 0:
        raise ZeroDivisionError("a dim was divided by zero")
    if divisor < 0:
        return _divide_by_constant(subtract((), p), -divisor)
    whole = _collect((m, c // divisor) for m, c in p)
    rest = _collect((m, c % divisor) for m, c in p)
    if as_constant(rest) is not None:
        return whole
    common = math.gcd(divisor, *(c for m, c in rest if m))
    rest, divisor = _collect((m, c // common) for m, c in rest), divisor // common
    inner = as_factor(rest[:1])
    if isinstance(inner, Quotient) and (first := as_constant(inner.denominator)):
        # (a // b + c) // d is (a + b·c) // (b·d), which keeps a chain of strides short.
        merged = add(inner.numerator, multiply(inner.denominator, rest[1:]))
        return add(whole, _divide_by_constant(merged, first * divisor))
    return add(whole, variable(Quotient(rest, constant(divisor))))


def _divide_exactly(p: Polynomial, q: Polynomial) -> Polynomial | None:
    result: Polynomial = ()
    divisor_factors, divisor = Counter(q[0][0]), q[0][1]
    while p:
        factors, coefficient = Counter(p[0][0]), p[0][1]
        if coefficient % divisor or not divisor_factors <= factors:
            return None
        term = _collect([((factors - divisor_factors).elements(), coefficient // divisor)])
        result, p = add(result, term), subtract(p, multiply(term, q))
    return result


def minimum(p: Polynomial, q: Polynomial) -> Polynomial:
    difference = subtract(p, q)
    if (flattened := _flattened_minimum(difference)) is not None:
        return add(q, flattened)
    above = tuple(term for term in difference if term[1] > 0)
    below = subtract(above, difference)
    if not below and _is_never_negative(above):
        return q
    if not above and _is_never_negative(below):
        return p
    left, right = sorted([above, below], key=lambda x: (as_constant(x) is not None, repr(x)))
    return add(subtract(p, above), variable(Minimum(left, right)))


def _is_never_negative(p: Polynomial) -> bool:
    factors = (factor for monomial, _ in p for factor in monomial if not isinstance(factor, str))
    parts = itertools.chain.from_iterable(factors)
    return all(coefficient > 0 for _, coefficient in p) and all(map(_is_never_negative, parts))


def _flattened_minimum(p: Polynomial) -> Polynomial | None:
    """Returns `min(p, 0)` without nesting, if `p` is linear in some `x` and in `min(x, k)`s.

    The result is then linear in `x` between corners, and a `min(x, k)` for each corner spells it in
    one way only. So a slice of a slice has the size of the one slice that does the same.
    """
    bends = {
        (factor.left, corner): coefficient
        for monomial, coefficient in p
        if len(monomial) == 1
        and isinstance(factor := monomial[0], Minimum)
        and (corner := as_constant(factor.right)) is not None
    }
    if len(bases := {x for x, _ in bends}) != 1:
        return None
    (x,), rest = bases, p
    for (_, corner), coefficient in bends.items():
        rest = subtract(rest, (((Minimum(x, constant(corner)),), coefficient),))
    slope = dict(rest).get(x[0][0], 0) // x[0][1]
    if (offset := as_constant(subtract(rest, multiply(x, constant(slope))))) is None:
        return None

    def value(at: int) -> int:
        return offset + slope * at + sum(c * min(at, k) for (_, k), c in bends.items())

    corners = {k for _, k in bends}
    for k, side in itertools.product(list(corners), (-1, 0)):
        if rise := value(k + side + 1) - value(k + side):  # so this piece's line meets 0
            root = k + -value(k) // rise
            corners |= {root, root + 1}
    last = max(corners)
    last_slope = min(value(last + 1), 0) - min(value(last), 0)
    result, reached = multiply(x, constant(last_slope)), last_slope * last
    for k in corners:
        before, here, after = (min(value(k + step), 0) for step in (-1, 0, 1))
        bend = 2 * here - before - after
        result = add(result, multiply(minimum(x, constant(k)), constant(bend))) if bend else result
        reached += bend * k
    return add(result, constant(min(value(last), 0) - reached))


def names(p: Polynomial) -> Iterator[str]:
    for monomial, _ in p:
        for factor in monomial:
            if isinstance(factor, str):
                yield factor
            else:
                yield from itertools.chain.from_iterable(map(names, factor))


def evaluate(p: Polynomial, lookup: Callable[[str], Any], lesser: Callable[..., object]) -> Any:
    """Computes `p` with whatever arithmetic the looked-up values have, and `lesser` for `min`."""

    def value(factor: Factor) -> Any:
        if isinstance(factor, str):
            return lookup(factor)
        left, right = (evaluate(part, lookup, lesser) for part in factor)
        return lesser(left, right) if isinstance(factor, Minimum) else left // right

    return sum(coefficient * math.prod(map(value, monomial)) for monomial, coefficient in p)


def render(p: Polynomial, atom: Callable[[str | int], str]) -> str:
    """Writes `p` as a Python expression, with `atom` spelling its names and numbers."""

    def operand(q: Polynomial) -> str:
        is_atom = as_constant(q) is not None or isinstance(as_factor(q), str)
        return render(q, atom) if is_atom else f"({render(q, atom)})"

    def factor(f: Factor, alone: bool) -> str:
        if isinstance(f, str):
            return atom(f)
        if isinstance(f, Minimum):
            return f"min({render(f.left, atom)}, {render(f.right, atom)})"
        text = f"{operand(f.numerator)} // {operand(f.denominator)}"
        return text if alone else f"({text})"

    text = ""
    for monomial, coefficient in sorted(p, key=lambda term: (not term[0], term[1] < 0)):
        alone = len(monomial) == 1 and (coefficient == 1 or (coefficient == -1 and bool(text)))
        parts = [factor(f, alone) for f in monomial]
        if abs(coefficient) != 1 or not parts:
            parts.append(atom(abs(coefficient)))
        signs = (" + ", " - ") if text else ("", "-")
        text += signs[coefficient < 0] + " * ".join(parts)
    return text or atom(0)
