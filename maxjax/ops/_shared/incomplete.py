"""The incomplete gamma and beta functions, on floats of one shape and dtype.

The values are JAX's. Its derivatives are NaN at the ends of the domain, and those of the beta
function by its parameters are missing.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import betaln, xlog1py, xlogy

from maxjax.ops._shared.slopes import with_slopes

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


lower_gamma = with_slopes(lax.igamma, _gamma_by_a, _gamma_by_x)
upper_gamma = with_slopes(
    lax.igammac, lambda a, x: -_gamma_by_a(a, x), lambda a, x: -_gamma_by_x(a, x)
)
beta = with_slopes(lax.betainc, _beta_by_a, _beta_by_b, _beta_by_x)
