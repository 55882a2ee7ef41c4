"""The op behind `F.dropout`, to which `maxjax.random` gives a key."""

from functools import partial
from numbers import Real

import jax
import jax.numpy as jnp
from jax import Array

from maxjax._dispatch.define import op_with
from maxjax._kit.dtypes import as_float, at_least_float32
from maxjax._kit.padding import true_shape
from maxjax._kit.roles import Exact, Operand
from maxjax._kit.traits import Sized
from maxjax.errors import ArgumentError, UsageError
from maxjax.ops._shared.drawing import by_true_position, unless_indexed


def check_probability(p: object, argument: str = "p") -> float:
    if not isinstance(p, Real):
        raise UsageError(f"{argument} must be a number, got {p!r}.")
    if not 0 <= float(p) <= 1:
        raise ArgumentError(f"{argument} must be from 0 to 1, got {p}.")
    return float(p)


@op_with(
    name="dropout", axes=Sized(exact=lambda x, generator, **_: unless_indexed(generator, x.shape))
)
def drop(x: Operand, key: Exact, generator: str | None, p: float) -> Array:
    key = jax.random.wrap_key_data(key, impl=generator)
    # Always float32, so that a key drops the same elements whatever the dtype.
    draws = by_true_position(partial(jax.random.uniform, key, dtype=jnp.float32), true_shape(x))
    x = as_float(x)
    scaled = at_least_float32(x) * (1 / (1 - p) if p < 1 else 0)
    return jnp.where(draws >= p, scaled, 0).astype(x.dtype)
