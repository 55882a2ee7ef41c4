"""Layer norm and RMS norm over the last axis, reading each row once."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.dtypes import at_least_float32
from maxjax.custom._registry import register_launcher
from maxjax.custom.kernels._rows import check_rows, map_rows
from maxjax.errors import ArgumentError


def _check_norm(x: Array, *vectors: Array, epsilon: Any = 0.0) -> None:
    check_rows(x, **dict(zip(("weight", "bias"), vectors, strict=False)))
    if not (isinstance(epsilon, int | float) and epsilon >= 0):
        raise ArgumentError(f"epsilon must be a number, 0 or more, got {epsilon!r}.")


def layer_norm_reference(x: Array, weight: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    centred = at_least_float32(x) - jnp.mean(at_least_float32(x), -1, keepdims=True)
    variance = jnp.mean(jnp.square(centred), -1, keepdims=True)
    return (
        centred * lax.rsqrt(variance + epsilon) * at_least_float32(weight) + at_least_float32(bias)
    ).astype(x.dtype)


@register_launcher("maxjax.layer_norm", reference=layer_norm_reference, validate=_check_norm)
def layer_norm(
    x: Array, weight: Array, bias: Array, *, epsilon: float = 1e-5, interpret: bool
) -> Array:
    width = x.shape[-1]

    def compute(inside: Array, row: Array, weight: Array, bias: Array) -> Array:
        centred = jnp.where(inside, row - jnp.sum(row) / width, 0.0)
        return centred * lax.rsqrt(jnp.sum(centred * centred) / width + epsilon) * weight + bias

    return map_rows(compute, x, weight, bias, interpret=interpret)


def rms_norm_reference(x: Array, weight: Array, *, epsilon: float = 1e-6) -> Array:
    mean_square = jnp.mean(jnp.square(at_least_float32(x)), -1, keepdims=True)
    return (
        at_least_float32(x) * lax.rsqrt(mean_square + epsilon) * at_least_float32(weight)
    ).astype(x.dtype)


@register_launcher("maxjax.rms_norm", reference=rms_norm_reference, validate=_check_norm)
def rms_norm(x: Array, weight: Array, *, epsilon: float = 1e-6, interpret: bool) -> Array:
    width = x.shape[-1]

    def compute(inside: Array, row: Array, weight: Array) -> Array:
        return row * lax.rsqrt(jnp.sum(row * row) / width + epsilon) * weight

    return map_rows(compute, x, weight, interpret=interpret)
