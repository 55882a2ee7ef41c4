"""Special functions of real numbers. Integers give float32, and a point outside the domain NaN."""

import jax.numpy as jnp
from jax import Array, lax

from maxjax._dispatch.define import op
from maxjax._kit.roles import Operand
from maxjax.ops._shared import incomplete, zeta_series
from maxjax.ops._shared.elementwise import real_valued


@op
def erf(x: Operand) -> Array:
    """Returns the error function.

    Example:
        >>> F.erf(jnp.array([0.0, 1.0])).tolist()
        [0.0, 0.8427...]
    """
    # XLA does not carry a sharding through its erf, but does through the select.
    return real_valued(lambda x: jnp.where(jnp.isnan(x), x, lax.erf(x)), x=x)


@op
def erfc(x: Operand) -> Array:
    """Returns `1 - erf(x)`, without losing digits for a large `x`.

    Example:
        >>> F.erfc(jnp.array([0.0, 5.0])).tolist()
        [1.0, 1.537...e-12]
    """
    return real_valued(lax.erfc, x=x)


@op
def lgamma(x: Operand) -> Array:
    """Returns `log|Γ(x)|`, which is inf at 0 and at the negative integers.

    Example:
        >>> F.lgamma(jnp.array([0.0, 5.0])).tolist()
        [inf, 3.1780...]
    """
    return real_valued(lax.lgamma, x=x)


@op
def digamma(x: Operand) -> Array:
    """Returns the derivative of `lgamma`: -inf at 0, and NaN at the negative integers.

    Example:
        >>> F.digamma(jnp.array([0.0, 1.0])).tolist()
        [-inf, -0.5772...]
    """
    return real_valued(zeta_series.digamma, x=x)


@op
def polygamma(n: Operand, x: Operand) -> Array:
    """Returns the `n`th derivative of `digamma`.

    Args:
        n: Integers or floats. One that is negative or not whole gives NaN.

    Example:
        >>> F.polygamma(jnp.array([0, 1, -1]), 1.0).tolist()
        [-0.5772..., 1.6449..., nan]
    """
    return real_valued(zeta_series.polygamma, n=n, x=x)


@op
def zeta(x: Operand, q: Operand) -> Array:
    """Returns the Hurwitz zeta function: the sum of `(q + k) ** -x` over k = 0, 1, 2, ...

    It is inf at `x = 1` and NaN below. A `q` that is not positive needs a whole `x`.

    Example:
        >>> F.zeta(jnp.array([1.0, 2.0]), 1.0).tolist()
        [inf, 1.6449...]
    """
    return real_valued(zeta_series.zeta, x=x, q=q)


@op
def igamma(a: Operand, x: Operand) -> Array:
    """Returns the regularized lower incomplete gamma function, for `a > 0` and `x >= 0`.

    Example:
        >>> F.igamma(1.0, jnp.array([0.0, 1.0, jnp.inf])).tolist()
        [0.0, 0.6321..., 1.0]
    """
    return real_valued(incomplete.lower_gamma, a=a, x=x)


@op
def igammac(a: Operand, x: Operand) -> Array:
    """Returns `1 - igamma(a, x)`, without losing digits for a large `x`.

    Example:
        >>> F.igammac(1.0, jnp.array([0.0, 1.0, jnp.inf])).tolist()
        [1.0, 0.3678..., 0.0]
    """
    return real_valued(incomplete.upper_gamma, a=a, x=x)


@op
def betainc(a: Operand, b: Operand, x: Operand) -> Array:
    """Returns the regularized incomplete beta function, for `a, b > 0` and `x` in [0, 1].

    Example:
        >>> F.betainc(2.0, 3.0, jnp.array([0.0, 0.25, 1.0])).tolist()
        [0.0, 0.2617..., 1.0]
    """
    return real_valued(incomplete.beta, a=a, b=b, x=x)
