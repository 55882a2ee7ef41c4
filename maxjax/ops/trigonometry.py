"""Circular and hyperbolic functions. Angles are in radians, and integers give float32."""

import jax.numpy as jnp
from jax import Array, lax

from maxjax._dispatch.define import elementwise
from maxjax._kit.roles import Operand
from maxjax.ops._shared.elementwise import float_valued, real_valued, with_slopes


@elementwise
def sin(x: Operand) -> Array:
    """Returns the sine of angles in radians.

    Example:
        >>> F.sin(jnp.array([0.0, 1.0])).tolist()
        [0.0, 0.8414...]
    """
    return float_valued(jnp.sin, x=x)


@elementwise
def cos(x: Operand) -> Array:
    """Returns the cosine of angles in radians.

    Example:
        >>> F.cos(jnp.array([0.0, 1.0])).tolist()
        [1.0, 0.5403...]
    """
    return float_valued(jnp.cos, x=x)


@elementwise
def tan(x: Operand) -> Array:
    """Returns the tangent of angles in radians.

    Example:
        >>> F.tan(jnp.array([0.0, 1.0])).tolist()
        [0.0, 1.5574...]
    """
    return float_valued(jnp.tan, x=x)


@elementwise
def asin(x: Operand) -> Array:
    """Returns the inverse sine, in [-π/2, π/2]. A real `x` outside [-1, 1] gives NaN.

    Example:
        >>> F.asin(jnp.array([0.0, 1.0, 2.0])).tolist()
        [0.0, 1.5707..., nan]
    """
    return float_valued(jnp.asin, x=x)


@elementwise
def acos(x: Operand) -> Array:
    """Returns the inverse cosine, in [0, π]. A real `x` outside [-1, 1] gives NaN.

    Example:
        >>> F.acos(jnp.array([1.0, -1.0, 2.0])).tolist()
        [0.0, 3.1415..., nan]
    """
    return float_valued(jnp.acos, x=x)


@elementwise
def atan(x: Operand) -> Array:
    """Returns the inverse tangent, in [-π/2, π/2].

    Example:
        >>> F.atan(jnp.array([0.0, 1.0])).tolist()
        [0.0, 0.7853...]
    """
    return float_valued(jnp.atan, x=x)


@elementwise
def atan2(y: Operand, x: Operand) -> Array:
    """Returns the angle of the point (x, y), in [-π, π]. The numerator `y` comes first.

    Example:
        >>> F.atan2(jnp.array([0.0, 1.0]), -1.0).tolist()
        [3.1415..., 2.3561...]
    """
    return real_valued(arctangent, y=y, x=x)


@elementwise
def sinh(x: Operand) -> Array:
    """Returns the hyperbolic sine.

    Example:
        >>> F.sinh(jnp.array([0.0, 1.0])).tolist()
        [0.0, 1.1752...]
    """
    return float_valued(jnp.sinh, x=x)


@elementwise
def cosh(x: Operand) -> Array:
    """Returns the hyperbolic cosine.

    Example:
        >>> F.cosh(jnp.array([1.0, -1.0])).tolist()
        [1.5430..., 1.5430...]
    """
    return float_valued(jnp.cosh, x=x)


@elementwise
def tanh(x: Operand) -> Array:
    """Returns the hyperbolic tangent.

    Example:
        >>> F.tanh(jnp.array([0.0, 1.0, jnp.inf])).tolist()
        [0.0, 0.7615..., 1.0]
    """
    return float_valued(jnp.tanh, x=x)


@elementwise
def asinh(x: Operand) -> Array:
    """Returns the inverse hyperbolic sine.

    Example:
        >>> F.asinh(jnp.array([0.0, 1.0])).tolist()
        [0.0, 0.8813...]
    """
    return float_valued(jnp.asinh, x=x)


@elementwise
def acosh(x: Operand) -> Array:
    """Returns the inverse hyperbolic cosine. A real `x` below 1 gives NaN.

    Example:
        >>> F.acosh(jnp.array([0.0, 1.0, 2.0])).tolist()
        [nan, 0.0, 1.3169...]
    """
    return float_valued(_acosh, x=x)


@elementwise
def atanh(x: Operand) -> Array:
    """Returns the inverse hyperbolic tangent: infinite at ±1, and NaN for a real `x` beyond.

    Example:
        >>> F.atanh(jnp.array([0.0, 1.0, 2.0])).tolist()
        [0.0, inf, nan]
    """
    return float_valued(jnp.atanh, x=x)


# JAX 0.10's slope, rsqrt(x² - 1), has the wrong sign in the left half of the complex plane.
_acosh = with_slopes(lax.acosh, lambda x: 1 / (jnp.sqrt(x - 1) * jnp.sqrt(x + 1)))


def _over_squared_radius(leg: Array, other: Array) -> Array:
    # Squaring underflows long before the slope overflows, and XLA turns a / r / r into a / r².
    inverse = 1 / jnp.hypot(leg, other)
    return leg * inverse * inverse


arctangent = with_slopes(
    jnp.atan2, lambda y, x: _over_squared_radius(x, y), lambda y, x: -_over_squared_radius(y, x)
)
