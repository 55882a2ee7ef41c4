"""Softmax over the last axis, reading each row once."""

import jax
import jax.numpy as jnp
from jax import Array

from maxjax.custom._registry import register_launcher
from maxjax.custom.kernels._rows import check_rows, map_rows
from maxjax.ops._dtypes import widened


def softmax_reference(x: Array) -> Array:
    return jax.nn.softmax(widened(x)).astype(x.dtype)


@register_launcher("maxjax.softmax", reference=softmax_reference, validate=check_rows)
def softmax(x: Array, *, interpret: bool) -> Array:
    def compute(inside: Array, row: Array) -> Array:
        row = jnp.where(inside, row, -jnp.inf)
        weights = jnp.exp(row - jnp.max(row))
        return weights / jnp.sum(weights)

    return map_rows(compute, x, interpret=interpret)
