"""Special functions of real numbers. Integers give float32, and a point outside the domain NaN."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import betaln, xlog1py, xlogy

from maxjax._dispatch.define import elementwise
from maxjax._kit.roles import Operand
from maxjax.ops._shared.elementwise import real_valued, with_slopes


@elementwise
def erf(x: Operand) -> Array:
    """Returns the error function.

    Example:
        >>> F.erf(jnp.array([0.0, 1.0])).tolist()
        [0.0, 0.8427...]
    """
    # XLA does not carry a sharding through its erf, but does through the select.
    return real_valued(lambda x: jnp.where(jnp.isnan(x), x, lax.erf(x)), x=x)


@elementwise
def erfc(x: Operand) -> Array:
    """Returns `1 - erf(x)`, without losing digits for a large `x`.

    Example:
        >>> F.erfc(jnp.array([0.0, 5.0])).tolist()
        [1.0, 1.537...e-12]
    """
    return real_valued(lax.erfc, x=x)


@elementwise
def lgamma(x: Operand) -> Array:
    """Returns `log|Γ(x)|`, which is inf at 0 and at the negative integers.

    Example:
        >>> F.lgamma(jnp.array([0.0, 5.0])).tolist()
        [inf, 3.1780...]
    """
    return real_valued(lax.lgamma, x=x)


@elementwise
def digamma(x: Operand) -> Array:
    """Returns the derivative of `lgamma`: -inf at 0, and NaN at the negative integers.

    Example:
        >>> F.digamma(jnp.array([0.0, 1.0])).tolist()
        [-inf, -0.5772...]
    """
    return real_valued(_digamma, x=x)


@elementwise
def polygamma(n: Operand, x: Operand) -> Array:
    """Returns the `n`th derivative of `digamma`.

    Args:
        n: Integers or floats. One that is negative or not whole gives NaN.

    Example:
        >>> F.polygamma(jnp.array([0, 1, -1]), 1.0).tolist()
        [-0.5772..., 1.6449..., nan]
    """
    return real_valued(_polygamma, n=n, x=x)


@elementwise
def zeta(x: Operand, q: Operand) -> Array:
    """Returns the Hurwitz zeta function: the sum of `(q + k) ** -x` over k = 0, 1, 2, ...

    It is inf at `x = 1` and NaN below. A `q` that is not positive needs a whole `x`.

    Example:
        >>> F.zeta(jnp.array([1.0, 2.0]), 1.0).tolist()
        [inf, 1.6449...]
    """
    return real_valued(_zeta, x=x, q=q)


@elementwise
def igamma(a: Operand, x: Operand) -> Array:
    """Returns the regularized lower incomplete gamma function, for `a > 0` and `x >= 0`.

    Example:
        >>> F.igamma(1.0, jnp.array([0.0, 1.0, jnp.inf])).tolist()
        [0.0, 0.6321..., 1.0]
    """
    return real_valued(_lower_gamma, a=a, x=x)


@elementwise
def igammac(a: Operand, x: Operand) -> Array:
    """Returns `1 - igamma(a, x)`, without losing digits for a large `x`.

    Example:
        >>> F.igammac(1.0, jnp.array([0.0, 1.0, jnp.inf])).tolist()
        [1.0, 0.3678..., 0.0]
    """
    return real_valued(_upper_gamma, a=a, x=x)


@elementwise
def betainc(a: Operand, b: Operand, x: Operand) -> Array:
    """Returns the regularized incomplete beta function, for `a, b > 0` and `x` in [0, 1].

    Example:
        >>> F.betainc(2.0, 3.0, jnp.array([0.0, 0.25, 1.0])).tolist()
        [0.0, 0.2617..., 1.0]
    """
    return real_valued(_beta, a=a, b=b, x=x)


_SUMMED_TERMS = 9

# The Bernoulli numbers B₂, B₄, ... B₂₀: enough for float64 after the terms that are summed.
_BERNOULLI = (
    1 / 6,
    -1 / 30,
    1 / 42,
    -1 / 30,
    5 / 66,
    -691 / 2730,
    7 / 6,
    -3617 / 510,
    43867 / 798,
    -174611 / 330,
)


def _zeta(x: Array, q: Array) -> Array:
    """`lax.zeta` has no derivatives, and both it and `lax.polygamma` are wrong well below zero."""
    # The terms below zero mirror a run of terms above it, which is the difference of two zetas.
    below_zero = q < 0
    fraction = q - jnp.floor(q)
    starts = jnp.stack([fraction, jnp.ceil(q) - q, 1 - q])
    ahead, mirrored, beyond = _positive_zeta(x, jnp.where(below_zero, starts, q))
    sign = _minus_one_to_the(x)
    total = jnp.where(below_zero, (ahead + sign * mirrored) - sign * beyond, ahead)

    total = jnp.where(below_zero & (x != jnp.floor(x)), jnp.nan, total)
    total = jnp.where((x == 1) | ((q <= 0) & (fraction == 0)), jnp.inf, total)
    return jnp.where(x >= 1, total, jnp.nan)


@jax.custom_jvp
def _digamma(x: Array) -> Array:
    return jnp.where(x == 0, -jnp.inf, lax.digamma(x))


_digamma.defjvps(lambda tangent, _, x: tangent * _zeta(jnp.full_like(x, 2), x))


def _polygamma(n: Array, x: Array) -> Array:
    n = lax.stop_gradient(n)
    order = jnp.maximum(n, 1)  # keeps the branch that is not taken, and so the gradient, finite
    factorial = jnp.round(jnp.exp(lax.lgamma(order + 1)))
    derivative = -_minus_one_to_the(order) * factorial * _zeta(order + 1, x)
    defined = (n >= 0) & (n == jnp.floor(n))
    return jnp.where(defined, jnp.where(n == 0, _digamma(x), derivative), jnp.nan)


def _positive_zeta(x: Array, q: Array) -> Array:
    """Sums the first terms, and the rest by the Euler-Maclaurin formula."""
    steps = jnp.arange(_SUMMED_TERMS, dtype=q.dtype)
    first = jnp.sum((q[..., None] + steps) ** -x[..., None], axis=-1)
    start = q + _SUMMED_TERMS
    # The series diverges for an x this large, but by then the rest is too small to count.
    tame = jnp.minimum(x, 6 * start)
    factor = tame / (2 * start)
    correction = jnp.full_like(q, 0.5)
    for j, bernoulli in enumerate(_BERNOULLI, 1):
        correction += bernoulli * factor
        k = 2 * j
        factor *= (tame + k - 1) / ((k + 1) * start) * (tame + k) / ((k + 2) * start)
    return first + start ** (1 - x) * (1 / (x - 1) + correction / start)


def _minus_one_to_the(n: Array) -> Array:
    return jnp.where(n % 2 == 0, 1, -1).astype(n.dtype)


# The continued fraction needs about √max(a, b) levels.
_LEVELS = 200


def _gamma_by_a(a: Array, x: Array) -> Array:
    return jnp.where(x == jnp.inf, 0, lax.igamma_grad_a(a, x))


def _gamma_by_x(a: Array, x: Array) -> Array:
    return jnp.where(x == jnp.inf, 0, jnp.exp(xlogy(a - 1, x) - x - lax.lgamma(a)))


def _beta_by_a(a: Array, b: Array, x: Array) -> Array:
    return jax.jvp(lambda a: _beta_by_fraction(a, b, x), (a,), (jnp.ones_like(a),))[1]


def _beta_by_b(a: Array, b: Array, x: Array) -> Array:
    return jax.jvp(lambda b: _beta_by_fraction(a, b, x), (b,), (jnp.ones_like(b),))[1]


def _beta_by_x(a: Array, b: Array, x: Array) -> Array:
    return jnp.exp(xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b))


def _beta_by_fraction(a: Array, b: Array, x: Array) -> Array:
    """The incomplete beta function as a continued fraction, which JAX can differentiate."""
    # The fraction converges quickly below the mean, and I(a, b, x) is 1 - I(b, a, 1 - x).
    flip = x > (a + 1) / (a + b + 2)
    a, b, x = jnp.where(flip, b, a), jnp.where(flip, a, b), jnp.where(flip, 1 - x, x)

    def add_level(below: Array, m: Array) -> tuple[Array, None]:
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        return 1 + odd / (1 + even / below), None

    levels = jnp.arange(_LEVELS, dtype=x.dtype)
    fraction, _ = lax.scan(add_level, jnp.ones_like(x), levels, reverse=True)
    log_beta = lax.lgamma(a) + lax.lgamma(b) - lax.lgamma(a + b)
    log_scale = a * jnp.log(jnp.where(x == 0, 1, x)) + b * jnp.log1p(-x) - log_beta
    area = jnp.where(x == 0, 0, jnp.exp(log_scale) / (a * fraction))
    return jnp.where(flip, 1 - area, area)


# The values are JAX's. Its derivatives are NaN at the ends of the domain, and those of the beta
# function by its parameters are missing.
_lower_gamma = with_slopes(lax.igamma, _gamma_by_a, _gamma_by_x)
_upper_gamma = with_slopes(
    lax.igammac, lambda a, x: -_gamma_by_a(a, x), lambda a, x: -_gamma_by_x(a, x)
)
_beta = with_slopes(lax.betainc, _beta_by_a, _beta_by_b, _beta_by_x)
