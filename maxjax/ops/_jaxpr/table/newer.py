"""Primitives that only newer JAX has, spelled out so that their files load under older JAX too."""

import functools
import math

from maxjax.ops import exponentials
from maxjax.ops._jaxpr.equations import Equation, entry
from maxjax.ops._jaxpr.table.elementwise import apply
from maxjax.ops._jaxpr.terms import View, constant, pointwise

# A function, and what its result is divided by.
_SCALED = {
    **{f"{name}pi": (name, math.pi) for name in ("acos", "asin", "atan", "atan2")},
    "log2p1": ("log1p", math.log(2)),
}


@entry(*_SCALED)
def _scaled(equation: Equation, *operands: View, **_: object) -> View:
    (name, unit), dtype = _SCALED[equation.name], equation.dtype
    return apply("div", dtype, apply(name, dtype, *operands), constant(unit, dtype))


@entry("log2")
def _log2(equation: Equation, x: View, **_: object) -> View:
    return pointwise("log2", exponentials.log2, x.dtype, x)


@entry("one_minus_square")
def _one_minus_square(equation: Equation, x: View, **_: object) -> View:
    factors = (apply(name, x.dtype, constant(1, x.dtype), x) for name in ("add", "sub"))
    return apply("mul", x.dtype, *factors)


@entry("fmuladd")
def _multiply_add(equation: Equation, lhs: View, rhs: View, term: View, **_: object) -> View:
    """Unlike `fma`, it may round the product."""
    return apply("add", equation.dtype, apply("mul", equation.dtype, lhs, rhs), term)


@entry("polynomial")
def _polynomial(equation: Equation, x: View, *coefficients: View, **_: object) -> View:
    """The constant term comes first."""
    terms = reversed(coefficients or [constant(0, x.dtype)])
    total = functools.reduce(lambda sum, term: _multiply_add(equation, sum, x, term), terms)
    return total.placed(range(len(total.shape)), equation.shape)


@entry("empty")
def _empty(equation: Equation, **_: object) -> View:
    return constant(0, equation.dtype).placed([], equation.shape)
