"""The normal distribution function from one polynomial: XLA's `erfc` evaluates three."""

import jax.numpy as jnp
from jax import Array

from maxjax.ops._tuned._lowering import lowering

# With t = 1 / (1 + 0.35 a), Φ(-a) is exp(-a²/2) t P(t). P, lowest power first, is a minimax fit
# for 0 <= a <= 14, past which Φ(-a) is 0 in float32. Its relative error is 3.2e-8.
_SCALE = 0.35
_POLYNOMIAL = (
    *(0.139621404, 0.139861877, 0.119832818, 0.105508197, -0.0231102817),
    *(0.159174792, -0.255714791, 0.143971949, -0.0291459799),
)


@lowering(lambda x: x.dtype == jnp.float32 and x.size >= 2**10, plain_derivative=True)
def by_polynomial(x: Array) -> Array:
    t = 1 / (1 + _SCALE * jnp.abs(x))
    tail = jnp.zeros_like(x)
    for coefficient in reversed(_POLYNOMIAL):
        tail = (tail + coefficient) * t
    tail *= jnp.exp(-0.5 * x * x)
    return jnp.where(x < 0, tail, 1 - tail)
