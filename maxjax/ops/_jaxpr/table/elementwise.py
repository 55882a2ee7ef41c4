"""Primitives that work on each element by itself."""

import functools
from collections.abc import Callable

import numpy as np
from jax import lax

from maxjax._dispatch.define import call_op
from maxjax.ops import arithmetic, comparisons, exponentials, logic, trigonometry
from maxjax.ops._jaxpr import patterns
from maxjax.ops._jaxpr.building import cast, select
from maxjax.ops._jaxpr.equations import Equation, entry
from maxjax.ops._jaxpr.lax_ops import FUNCTIONS, LAX_ELEMENTWISE
from maxjax.ops._jaxpr.terms import Unsupported, View, constant, pointwise

# These ops have the primitive's values and derivatives for every dtype that it takes.
_SAME: dict[str, Callable[..., object]] = {
    "add": arithmetic.add,
    "sub": arithmetic.sub,
    "mul": arithmetic.mul,
    "neg": arithmetic.negate,
    "square": arithmetic.square,
    "eq": comparisons.equal,
    "ne": comparisons.not_equal,
    "is_finite": comparisons.is_finite,
    "exp": exponentials.exp,
    "log": exponentials.log,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tanh": trigonometry.tanh,
}
_SAME_ON_BOOLS: dict[str, Callable[..., object]] = {
    "and": logic.logical_and,
    "or": logic.logical_or,
    "not": logic.logical_not,
}
# NumPy gives the same bits for these, so patterns can be shown their results on known numbers.
_ON_NUMBERS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "gt": np.greater}
# An operand that changes nothing: on which side it may be, and its value.
_NEUTRAL = {"sub": ([1], 0), "max": ([0, 1], -np.inf), "min": ([0, 1], np.inf)}


def apply(name: str, dtype: np.dtype, *operands: View, numbers: tuple[int, ...] = ()) -> View:
    same = _SAME_ON_BOOLS if operands[0].dtype == bool else _SAME
    record = same.get(name, lambda *tensors: call_op(LAX_ELEMENTWISE, tensors, name, numbers))
    return pointwise(" ".join([name, *map(str, numbers)]), record, dtype, *operands)


@entry(*FUNCTIONS)
def _function(equation: Equation, *operands: View, **parameters: object) -> View:
    name = equation.name
    if parameters.get("out_dtype") is not None:
        operands = tuple(cast(x, equation.dtype) for x in operands)
    if parameters.get("accuracy") is not None:
        raise Unsupported
    if name in _ON_NUMBERS and None not in (numbers := [x.scalar for x in operands]):
        with np.errstate(all="ignore"):
            known = _ON_NUMBERS[name](*np.array(numbers, operands[0].dtype))
        return constant(known, equation.dtype).placed([], equation.shape)
    sides, neutral = (
        ([0, 1], True) if (name, equation.dtype) == ("and", bool) else _NEUTRAL.get(name, ([], 0))
    )
    for side in sides:
        if operands[side].scalar == neutral:
            return _spread(operands[1 - side], equation)
    return patterns.recognized(apply(name, equation.dtype, *operands))


def _spread(x: View, equation: Equation) -> View:
    return x.placed(range(len(x.shape)), equation.shape)


@entry("add_any")
def _add_any(equation: Equation, lhs: View, rhs: View) -> View:
    return apply("add", equation.dtype, lhs, rhs)


@entry("integer_pow")
def _integer_pow(equation: Equation, x: View, y: int) -> View:
    if y == 2:
        return apply("square", x.dtype, x)
    return apply("integer_pow", x.dtype, x, numbers=(y,))


@entry("round")
def _round(equation: Equation, x: View, rounding_method: lax.RoundingMethod) -> View:
    return apply("round", x.dtype, x, numbers=(int(rounding_method),))


@entry("reduce_precision")
def _reduce_precision(equation: Equation, x: View, exponent_bits: int, mantissa_bits: int) -> View:
    return apply("reduce_precision", x.dtype, x, numbers=(exponent_bits, mantissa_bits))


@entry("bitcast_convert_type")
def _bitcast(equation: Equation, x: View, **_: object) -> View:
    if x.dtype.itemsize != equation.dtype.itemsize:
        raise Unsupported
    record = lambda tensor: call_op(LAX_ELEMENTWISE, [tensor], "bitcast", (), equation.dtype)  # noqa: E731
    return pointwise("bitcast", record, equation.dtype, x)


@entry("convert_element_type")
def _convert(equation: Equation, x: View, **_: object) -> View:
    if x.dtype.kind == "c" and equation.dtype == bool:
        raise Unsupported
    return cast(x, equation.dtype)


@entry("select_n")
def _select_n(equation: Equation, which: View, *cases: View) -> View:
    if which.scalar in range(len(cases)):
        return _spread(cases[int(which.scalar or 0)], equation)

    def over(rest: View, number: int) -> View:
        is_it = apply("ge", np.dtype(bool), which, constant(number, which.dtype))
        return select(which if which.dtype == bool else is_it, cases[number], rest)

    return _spread(functools.reduce(over, range(1, len(cases)), cases[0]), equation)


@entry("copy", "device_put", "name", "optimization_barrier", "sharding_constraint", "stage")
def _same(equation: Equation, *operands: View, **_: object) -> tuple[View, ...]:
    return operands
