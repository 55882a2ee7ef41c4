"""Powers of 2 from their exponent bits: XLA's `pow` takes one element at a time."""

import math

import jax.numpy as jnp
from jax import Array, lax

from maxjax.ops._tuned._lowering import lowering


@lowering(lambda x: x.dtype == jnp.float32 and x.size >= 2**10, plain_derivative=True)
def by_bits(x: Array) -> Array:
    x = jnp.clip(x, -160, 160)  # past which the power is 0 or infinite
    whole = jnp.round(x)
    power, exponent = jnp.exp((x - whole) * math.log(2)), whole.astype(jnp.int32)
    # In two steps, so that each factor is a normal number.
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        power *= lax.bitcast_convert_type((part + 127) << 23, jnp.float32)
    return power
