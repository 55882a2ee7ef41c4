"""Elementwise functions of large float32 arrays."""

import math

import jax.numpy as jnp
from jax import Array, lax

from maxjax.ops._tuned._lowering import lowering

# With t = 1 / (1 + 0.35 a), Φ(-a) is exp(-a²/2) t P(t). P, lowest power first, is a minimax fit
# for 0 <= a <= 14, past which Φ(-a) is 0 in float32. Its relative error is 3.2e-8.
_SCALE = 0.35
_POLYNOMIAL = (
    *(0.139621404, 0.139861877, 0.119832818, 0.105508197, -0.0231102817),
    *(0.159174792, -0.255714791, 0.143971949, -0.0291459799),
)


@lowering(lambda x: x.dtype == jnp.float32 and x.size >= 2**10, plain_derivative=True)
def normal_by_polynomial(x: Array) -> Array:
    """Computes Φ from one polynomial: XLA's `erfc` evaluates three."""
    t = 1 / (1 + _SCALE * jnp.abs(x))
    tail = jnp.zeros_like(x)
    for coefficient in reversed(_POLYNOMIAL):
        tail = (tail + coefficient) * t
    tail *= jnp.exp(-0.5 * x * x)
    return jnp.where(x < 0, tail, 1 - tail)


@lowering(lambda x: x.dtype == jnp.float32 and x.size >= 2**10, plain_derivative=True)
def exp2_by_bits(x: Array) -> Array:
    """Builds powers of 2 from their exponent bits: XLA's `pow` takes one element at a time."""
    x = jnp.clip(x, -160, 160)  # past which the power is 0 or infinite
    whole = jnp.round(x)
    power, exponent = jnp.exp((x - whole) * math.log(2)), whole.astype(jnp.int32)
    # In two steps, so that each factor is a normal number.
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        power *= lax.bitcast_convert_type((part + 127) << 23, jnp.float32)
    return power
