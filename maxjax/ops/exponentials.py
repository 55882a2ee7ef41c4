"""Exponentials, logarithms and roots. Integers give float32."""

import math
from collections.abc import Callable
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._dispatch.define import elementwise
from maxjax._kit.dtypes import is_complex
from maxjax._kit.roles import Operand
from maxjax.ops._shared.elementwise import float_valued
from maxjax.ops._shared.sharding import partitioned, splits
from maxjax.ops._tuned.elementwise import exp2_by_bits


@elementwise
def exp(x: Operand) -> Array:
    """Returns e to the power `x`.

    Example:
        >>> F.exp(jnp.array([-jnp.inf, 0.0, 1.0])).tolist()
        [0.0, 1.0, 2.7182...]
    """
    return float_valued(jnp.exp, x=x)


@elementwise
def expm1(x: Operand) -> Array:
    """Returns `exp(x) - 1`, without losing digits near 0.

    Example:
        >>> F.expm1(jnp.array([0.0, 1e-10])).tolist()
        [0.0, 1.0000...e-10]
    """
    return float_valued(jnp.expm1, x=x)


@elementwise
def exp2(x: Operand) -> Array:
    """Returns 2 to the power `x`.

    Example:
        >>> F.exp2(jnp.array([-1, 0, 13])).tolist()
        [0.5, 1.0, 8192.0]
    """
    return float_valued(_exp2, x=x)


@exp2_by_bits
def _exp2(x: Array) -> Array:
    return jnp.power(2.0, x)  # jnp.exp2 is exp(x * log(2)), which misses whole powers


@elementwise
def exp10(x: Operand) -> Array:
    """Returns 10 to the power `x`.

    Example:
        >>> F.exp10(jnp.array([0, 3])).tolist()
        [1.0, 1000.0]
    """
    return float_valued(lambda x: jnp.power(10.0, x), x=x)


@elementwise
def log(x: Operand) -> Array:
    """Returns the natural logarithm: -inf at 0, and NaN for a negative real `x`.

    Example:
        >>> F.log(jnp.array([-1.0, 0.0, 1.0, 2.0])).tolist()
        [nan, -inf, 0.0, 0.6931...]
    """
    return float_valued(jnp.log, x=x)


@elementwise
def log1p(x: Operand) -> Array:
    """Returns `log(1 + x)`, without losing digits near 0.

    Example:
        >>> F.log1p(jnp.array([-1.0, 1e-10])).tolist()
        [-inf, 1.0000...e-10]
    """
    return float_valued(jnp.log1p, x=x)


@elementwise
def log2(x: Operand) -> Array:
    """Returns the logarithm to base 2, which is whole for a power of 2.

    Example:
        >>> F.log2(jnp.array([0.5, 1.0, 8192.0])).tolist()
        [-1.0, 0.0, 13.0]
    """
    return float_valued(lambda x: _exact_at_powers(jnp.log2, 2, x), x=x)


@elementwise
def log10(x: Operand) -> Array:
    """Returns the logarithm to base 10, which is whole for a power of 10.

    Example:
        >>> F.log10(jnp.array([0.01, 1.0, 1000.0])).tolist()
        [-2.0, 0.0, 3.0]
    """
    return float_valued(lambda x: _exact_at_powers(jnp.log10, 10, x), x=x)


@elementwise
def sqrt(x: Operand) -> Array:
    """Returns the square root. A negative real `x` gives NaN.

    Example:
        >>> F.sqrt(jnp.array([-1.0, 0.0, 9.0])).tolist()
        [nan, 0.0, 3.0]
    """
    return float_valued(jnp.sqrt, x=x)


@elementwise
def rsqrt(x: Operand) -> Array:
    """Returns `1 / sqrt(x)`: inf at 0, and NaN for a negative real `x`.

    Example:
        >>> F.rsqrt(jnp.array([-1.0, 0.0, 2.0])).tolist()
        [nan, inf, 0.7071...]
    """
    return float_valued(lax.rsqrt, x=x)


def _exact_at_powers(logarithm: Callable[[Array], Array], base: int, x: Array) -> Array:
    """Mends the last digit of a logarithm where it should be whole, for `floor` and `ceil`."""
    estimate = logarithm(x)
    if is_complex(x.dtype):
        return estimate
    limit = int(math.log(int(jnp.finfo(x.dtype).max) * 2 // 3, base))  # the last finite power
    powers = np.array([Fraction(base) ** k for k in range(-limit, limit + 1)], x.dtype)
    whole = jnp.round(estimate)
    place = (whole + limit).astype(jnp.int32)
    nearest = partitioned(splits(x), lambda at: jnp.take(powers, at, mode="clip"), place)
    is_power = (x == nearest) & jnp.isfinite(whole)
    return estimate + lax.stop_gradient(jnp.where(is_power, whole - estimate, 0))
