"""Softmax over the last axis, reading each row once."""

import jax
import jax.numpy as jnp
from jax import Array

from maxjax._kit.dtypes import at_least_float32
from maxjax.custom._registry import register_launcher
from maxjax.custom.kernels._rows import check_rows, map_rows


def softmax_reference(x: Array) -> Array:
    return jax.nn.softmax(at_least_float32(x)).astype(x.dtype)


@register_launcher("maxjax.softmax", reference=softmax_reference, validate=check_rows)
def softmax(x: Array, *, interpret: bool) -> Array:
    def compute(inside: Array, row: Array) -> Array:
        row = jnp.where(inside, row, -jnp.inf)
        weights = jnp.exp(row - jnp.max(row))
        return weights / jnp.sum(weights)

    return map_rows(compute, x, interpret=interpret)
