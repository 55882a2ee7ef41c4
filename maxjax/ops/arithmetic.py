"""Arithmetic. Operands broadcast, and the result has their common dtype unless an op says not.

Bools count as 0 and 1. With no number beside them the result is bool too, true where it is not 0,
so that `add` is "or" and `mul` is "and". `sub` and `negate` refuse them: -1 is not a bool.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._dispatch.define import composite, elementwise, op_with
from maxjax._kit.dtypes import (
    allowed_dtype,
    as_float,
    at_least_float32,
    check_real,
    is_complex,
    is_float,
    is_inexact,
    is_integer,
    promote,
)
from maxjax._kit.roles import Operand, Operands
from maxjax._kit.sizes import check_alike
from maxjax._kit.traits import PARALLEL
from maxjax.errors import DTypeError
from maxjax.ops._shared.elementwise import aligned, float_valued, in_common_dtype, with_slopes
from maxjax.ops._shared.nans import guard_nan

# Exponents that are compiled in, since a few products are much faster than a general power.
_MULTIPLIED_OUT = range(-4, 9)


@elementwise
def add(lhs: Operand, rhs: Operand) -> Array:
    """Returns `lhs + rhs`.

    Example:
        >>> F.add(jnp.array([1, 2]), jnp.array([[10], [20]])).tolist()
        [[11, 12], [21, 22]]
    """
    return jnp.add(*aligned(lhs=lhs, rhs=rhs))


@elementwise
def add_n(inputs: Operands) -> Array:
    """Returns the sum of one or more tensors of one shape. They do not broadcast.

    Example:
        >>> F.add_n([jnp.array([1, 2]), jnp.array([10, 20]), jnp.array([100, 200])]).tolist()
        [111, 222]
    """
    check_alike("inputs", inputs)
    terms = promote(*inputs)
    return functools.reduce(jnp.add, map(at_least_float32, terms)).astype(terms[0].dtype)


@elementwise
def sub(lhs: Operand, rhs: Operand) -> Array:
    """Returns `lhs - rhs`. Two bools are refused.

    Example:
        >>> F.sub(10, jnp.array([1, 2])).tolist()
        [9, 8]
    """
    lhs, rhs = aligned(lhs=lhs, rhs=rhs)
    _refuse_bool("lhs or rhs", lhs, "F.logical_xor or F.logical_not")
    return lhs - rhs


@elementwise
def mul(lhs: Operand, rhs: Operand) -> Array:
    """Returns `lhs * rhs`.

    Example:
        >>> F.mul(jnp.array([1, 2]), 0.5).tolist()
        [0.5, 1.0]
    """
    return jnp.multiply(*aligned(lhs=lhs, rhs=rhs))


@op_with(widens=True, axes=PARALLEL, rowwise=True)
def div(lhs: Operand, rhs: Operand) -> Array:
    """Returns `lhs / rhs`. Two integers give float64, or float32 where 64-bit types are off.

    Example:
        >>> F.div(jnp.array([1, 3]), jnp.array([0, 2])).tolist()
        [inf, 1.5]
    """
    if not (is_inexact(lhs.dtype) or is_inexact(rhs.dtype)):
        lhs, rhs = lhs.astype(allowed_dtype(np.float64)), rhs.astype(allowed_dtype(np.float64))
    return float_valued(_divide, lhs=lhs, rhs=rhs)


@elementwise
def floor_div(lhs: Operand, rhs: Operand) -> Array:
    """Returns the quotient rounded down, as Python's `//` does. Its remainder is `mod`.

    An integer divided by 0 is 0.

    Example:
        >>> F.floor_div(jnp.array([-7, 7]), 2).tolist()
        [-4, 3]
    """
    check_real(lhs=lhs, rhs=rhs)
    return in_common_dtype(_floored_quotient, lhs=lhs, rhs=rhs)


@elementwise
def mod(lhs: Operand, rhs: Operand) -> Array:
    """Returns the remainder with the sign of `rhs`, as Python's `%` does. An integer mod 0 is 0.

    Example:
        >>> F.mod(jnp.array([-7, 7]), 2).tolist()
        [1, 1]
    """
    check_real(lhs=lhs, rhs=rhs)
    return in_common_dtype(jnp.remainder, lhs=lhs, rhs=rhs)


@elementwise
def trunc_div(lhs: Operand, rhs: Operand) -> Array:
    """Returns the quotient rounded toward zero. Its remainder is `fmod`.

    An integer divided by 0 is 0.

    Example:
        >>> F.trunc_div(jnp.array([-7, 7]), 2).tolist()
        [-3, 3]
    """
    check_real(lhs=lhs, rhs=rhs)
    return in_common_dtype(_truncated_quotient, lhs=lhs, rhs=rhs)


@elementwise
def fmod(lhs: Operand, rhs: Operand) -> Array:
    """Returns the remainder with the sign of `lhs`, as C's `fmod` does. An integer mod 0 is 0.

    Example:
        >>> F.fmod(jnp.array([-7, 7]), 2).tolist()
        [-1, 1]
    """
    check_real(lhs=lhs, rhs=rhs)
    return in_common_dtype(jnp.fmod, lhs=lhs, rhs=rhs)


@composite
def pow(lhs: Operand, rhs: Operand) -> Array:
    """Returns `lhs` to the power `rhs`.

    Anything to the power 0 is 1. A negative real base needs a whole exponent, or gives NaN.
    Integers stay integers, so a negative power of one is rounded toward zero.

    Example:
        >>> F.pow(jnp.array([-2, 3]), 3).tolist()
        [-8, 27]
    """
    if isinstance(rhs, int | float | np.integer | np.floating) and rhs in _MULTIPLIED_OUT:
        return _whole_power(lhs, int(rhs), isinstance(rhs, float | np.floating))
    if type(rhs) is float and rhs == 0.5:
        return _half_power(lhs)
    return _pow(lhs, rhs)


@op_with(name="pow", axes=PARALLEL, rowwise=True)
def _whole_power(lhs: Operand, exponent: int, exponent_is_float: bool) -> Array:
    def power(base: Array) -> Array:
        if exponent < 0 and is_integer(base.dtype):
            return _integer_power(base, jnp.asarray(exponent, jnp.int8))
        return lax.integer_pow(base, exponent)

    return in_common_dtype(power, lhs=as_float(lhs) if exponent_is_float else lhs)


@op_with(name="pow", axes=PARALLEL, rowwise=True)
def _half_power(lhs: Operand) -> Array:
    """With 0.5 as a constant in the program, XLA turns the power into a square root."""
    return in_common_dtype(lambda base: base**0.5, lhs=as_float(lhs))


@elementwise
def _pow(lhs: Operand, rhs: Operand) -> Array:
    def power(base: Array, exponent: Array) -> Array:
        if is_integer(base.dtype):
            return _integer_power(base, exponent)
        # The slope of x ** 0 at 0 would come out as 0 * inf.
        return lax.pow(jnp.where((base == 0) & (exponent == 0), 1, base), exponent)

    return in_common_dtype(power, lhs=lhs, rhs=rhs)


@elementwise
def square(x: Operand) -> Array:
    """Returns `x * x`.

    Example:
        >>> F.square(jnp.array([-2, 3])).tolist()
        [4, 9]
    """
    return in_common_dtype(jnp.square, x=x)


@elementwise
def squared_difference(lhs: Operand, rhs: Operand) -> Array:
    """Returns `|lhs - rhs|²`, which is complex with no imaginary part for complex operands.

    Example:
        >>> F.squared_difference(jnp.array([1, 5]), 3).tolist()
        [4, 4]
    """
    return in_common_dtype(lambda a, b: _squared_modulus(a - b), lhs=lhs, rhs=rhs)


@elementwise
def reciprocal(x: Operand) -> Array:
    """Returns `1 / x`. Integers give float32.

    Example:
        >>> F.reciprocal(jnp.array([0, 4])).tolist()
        [inf, 0.25]
    """
    return float_valued(jnp.reciprocal, x=x)


@elementwise
def negate(x: Operand) -> Array:
    """Returns `-x`. Unsigned integers wrap around, and bools are refused.

    Example:
        >>> F.negate(jnp.array([1, -2])).tolist()
        [-1, 2]
    """
    _refuse_bool("x", x, "F.logical_not")
    return -x


@elementwise
def abs(x: Operand) -> Array:
    """Returns the magnitude, which is real for a complex `x`. For a real one, the slope at 0 is 0.

    Example:
        >>> F.abs(jnp.array([1, -2])).tolist()
        [1, 2]
    """
    return _magnitude(x) if is_float(x.dtype) else jnp.abs(x)


@elementwise
def sign(x: Operand) -> Array:
    """Returns -1, 0 or 1, and NaN for NaN. A complex `x` gives `x / |x|`, or 0 at 0.

    Example:
        >>> F.sign(jnp.array([-2.5, 0.0, 3.0])).tolist()
        [-1.0, 0.0, 1.0]
    """
    if is_complex(x.dtype):  # jnp.sign has the same values, but claims a slope of 0
        modulus = jnp.abs(jnp.where(x == 0, 1, x))
        return lax.complex(x.real / modulus, x.imag / modulus)
    return in_common_dtype(jnp.sign, x=x)


@elementwise
def elementwise_max(lhs: Operand, rhs: Operand) -> Array:
    """Returns the greater of each pair, or NaN if either is. `F.max(lhs, rhs)` is the same.

    Example:
        >>> F.elementwise_max(jnp.array([1, 5]), 3).tolist()
        [3, 5]
    """
    check_real(lhs=lhs, rhs=rhs)
    return guard_nan(jnp.maximum(*aligned(lhs=lhs, rhs=rhs)))


@elementwise
def elementwise_min(lhs: Operand, rhs: Operand) -> Array:
    """Returns the lesser of each pair, or NaN if either is. `F.min(lhs, rhs)` is the same.

    Example:
        >>> F.elementwise_min(jnp.array([1, 5]), 3).tolist()
        [1, 3]
    """
    check_real(lhs=lhs, rhs=rhs)
    return guard_nan(jnp.minimum(*aligned(lhs=lhs, rhs=rhs)))


@elementwise
def clamp(x: Operand, lower_bound: Operand, upper_bound: Operand) -> Array:
    """Limits `x` to a range. Where the bounds cross, the lower wins. `F.clip` is the same.

    Example:
        >>> F.clamp(jnp.array([-5, 1, 5]), 0, 3).tolist()
        [0, 1, 3]
    """
    check_real(x=x, lower_bound=lower_bound, upper_bound=upper_bound)
    x, lower, upper = aligned(x=x, lower_bound=lower_bound, upper_bound=upper_bound)
    return guard_nan(jnp.maximum(jnp.minimum(x, upper), lower))


clip = clamp


def _refuse_bool(argument: str, x: Array, alternative: str) -> None:
    if x.dtype == jnp.bool_:
        raise DTypeError(
            f"{argument} must hold numbers, got bool.\nUse {alternative}, or F.cast to a number."
        )


def _quotient(lhs: Array, rhs: Array) -> Array:
    # XLA multiplies by the reciprocal of a broadcast divisor, and then 41 / 41 is not 1.
    # It cannot when the divisor seems to depend on the dividend.
    return lhs / jnp.where(jnp.isnan(lhs), lhs, rhs)


# JAX's slope has the square of the divisor, which underflows: at 0 / 1e-20 it would be NaN.
_divide = with_slopes(_quotient, lambda _, rhs: 1 / rhs, lambda lhs, rhs: -(lhs / rhs) / rhs)

# JAX's slope at 0 is 1, which would push a weight off the minimum of an L1 penalty.
_magnitude = with_slopes(jnp.abs, jnp.sign)


def _floored_quotient(lhs: Array, rhs: Array) -> Array:
    quotient = jnp.floor_divide(lhs, rhs)
    return jnp.where(rhs == 0, 0, quotient) if is_integer(lhs.dtype) else quotient


def _truncated_quotient(lhs: Array, rhs: Array) -> Array:
    if is_integer(lhs.dtype):
        return jnp.where(rhs == 0, 0, lax.div(lhs, rhs))
    # Dividing first may round up to a whole number, and then fmod is not the remainder.
    remainder = jnp.nan_to_num(lax.rem(lhs, rhs))
    return jnp.round((lhs - remainder) / rhs)


def _integer_power(base: Array, exponent: Array) -> Array:
    is_fraction = (exponent < 0) & (jnp.abs(base) != 1)
    return jnp.where(is_fraction, 0, jnp.power(base, exponent).astype(base.dtype))


def _squared_modulus(x: Array) -> Array:
    return x.real * x.real + x.imag * x.imag if is_complex(x.dtype) else x * x


@elementwise
def nan_to_num(
    x: Operand, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Array:
    """Replaces NaN and the infinities with numbers. A complex number's parts are treated apart.

    Args:
        posinf: What replaces inf, by default the largest finite value of the dtype.
        neginf: What replaces -inf, by default the lowest.

    Example:
        >>> F.nan_to_num(jnp.array([jnp.nan, jnp.inf, 2.0]), posinf=9).tolist()
        [0.0, 9.0, 2.0]
    """
    if not is_inexact(x.dtype):
        return x
    limits = jnp.finfo(x.dtype)
    high = float(limits.max) if posinf is None else posinf
    low = float(limits.min) if neginf is None else neginf

    def replaced(part: Array) -> Array:
        bounded = jnp.where(jnp.isinf(part), jnp.where(part > 0, high, low), part)
        return jnp.where(jnp.isnan(part), nan, bounded)

    if is_complex(x.dtype):
        return lax.complex(replaced(x.real), replaced(x.imag))
    return replaced(at_least_float32(x)).astype(x.dtype)
