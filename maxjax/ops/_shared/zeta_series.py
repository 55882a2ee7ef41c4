"""The Hurwitz zeta function and the derivatives of log Γ, on floats of one shape and dtype.

`lax.zeta` has no derivatives, and both it and `lax.polygamma` are wrong well below zero.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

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


def zeta(x: Array, q: Array) -> Array:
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
def digamma(x: Array) -> Array:
    return jnp.where(x == 0, -jnp.inf, lax.digamma(x))


digamma.defjvps(lambda tangent, _, x: tangent * zeta(jnp.full_like(x, 2), x))


def polygamma(n: Array, x: Array) -> Array:
    n = lax.stop_gradient(n)
    order = jnp.maximum(n, 1)  # keeps the branch that is not taken, and so the gradient, finite
    factorial = jnp.round(jnp.exp(lax.lgamma(order + 1)))
    derivative = -_minus_one_to_the(order) * factorial * zeta(order + 1, x)
    defined = (n >= 0) & (n == jnp.floor(n))
    return jnp.where(defined, jnp.where(n == 0, digamma(x), derivative), jnp.nan)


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
