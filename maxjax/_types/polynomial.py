"""Integer polynomials with floor division, in a canonical form: the algebra behind `Dim`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple


class Quotient(NamedTuple):
    """A floor division that does not simplify."""

    numerator: Polynomial
    denominator: Polynomial


Factor = str | Quotient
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
    """Returns the name or quotient that `p` is, if it is nothing more."""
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


def names(p: Polynomial) -> Iterator[str]:
    for monomial, _ in p:
        for factor in monomial:
            if isinstance(factor, str):
                yield factor
            else:
                yield from names(factor.numerator + factor.denominator)


def evaluate(p: Polynomial, lookup: Callable[[str], Any]) -> Any:
    """Computes `p` with whatever arithmetic the looked-up values have."""

    def value(factor: Factor) -> Any:
        if isinstance(factor, str):
            return lookup(factor)
        return evaluate(factor.numerator, lookup) // evaluate(factor.denominator, lookup)

    return sum(coefficient * math.prod(map(value, monomial)) for monomial, coefficient in p)


def render(p: Polynomial, atom: Callable[[str | int], str]) -> str:
    """Writes `p` as a Python expression, with `atom` spelling its names and numbers."""

    def operand(q: Polynomial) -> str:
        is_atom = as_constant(q) is not None or isinstance(as_factor(q), str)
        return render(q, atom) if is_atom else f"({render(q, atom)})"

    def factor(f: Factor, alone: bool) -> str:
        if isinstance(f, str):
            return atom(f)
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
