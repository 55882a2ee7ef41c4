"""Softmax, layer norm and RMS norm over the last axis, reading each row once."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, Ref, lax

from maxjax._kit.dtypes import at_least_float32, is_float
from maxjax._kit.shapes import check_min_rank, show
from maxjax.custom._backends import THREADS, launch
from maxjax.custom._registry import register_launcher
from maxjax.errors import ArgumentError, DTypeError, ShapeError

# A row has to fit in the registers of one thread block.
_WIDEST_ROW = 2**14


def check_rows(x: Array, **vectors: Array) -> None:
    check_min_rank(1, x=x)
    for name, operand in {"x": x, **vectors}.items():
        if not is_float(operand.dtype):
            raise DTypeError(f"{name} must hold floats, got {operand.dtype}.\nUse F.cast.")
    for name, vector in vectors.items():
        if vector.shape != x.shape[-1:]:
            raise ShapeError(
                f"{name} must have shape {show(x.shape[-1:])}, to match the last axis of x, "
                f"got {show(vector.shape)}."
            )


def _map_rows(compute: Callable[..., Array], x: Array, *vectors: Array, interpret: bool) -> Array:
    """Launches `compute(inside, row, *vectors)` for each row of `x`, in float32 at least.

    A row comes padded with zeros to a multiple of `THREADS`. `inside` is false there.
    """
    if x.size == 0:
        return x
    width = x.shape[-1]
    if width > _WIDEST_ROW:
        raise NotImplementedError(f"a row of {width} is longer than {_WIDEST_ROW}.")
    padding = -width % THREADS

    def kernel(step: Sequence[Array], x_ref: Ref, *refs: Ref) -> None:
        (row,), (*vector_refs, out_ref) = step, refs
        inside = jnp.arange(width + padding, dtype=jnp.int32) < width
        loaded = map(at_least_float32, [x_ref[row], *(ref[...] for ref in vector_refs)])
        out_ref[row] = compute(inside, *loaded).astype(x.dtype)

    rows = jnp.pad(x.reshape(-1, width), [(0, 0), (0, padding)])
    operands = [rows, *(jnp.pad(vector, (0, padding)) for vector in vectors)]
    (result,) = launch(kernel, operands, [rows], grid=(len(rows),), interpret=interpret)
    return result[:, :width].reshape(x.shape)


def softmax_reference(x: Array) -> Array:
    return jax.nn.softmax(at_least_float32(x)).astype(x.dtype)


@register_launcher(
    "maxjax.softmax", reference=softmax_reference, validate=check_rows, parallel=slice(-1)
)
def softmax(x: Array, *, interpret: bool) -> Array:
    def compute(inside: Array, row: Array) -> Array:
        row = jnp.where(inside, row, -jnp.inf)
        weights = jnp.exp(row - jnp.max(row))
        return weights / jnp.sum(weights)

    return _map_rows(compute, x, interpret=interpret)


def _check_norm(x: Array, *vectors: Array, epsilon: object = 0.0) -> None:
    check_rows(x, **dict(zip(("weight", "bias"), vectors, strict=False)))
    if not (isinstance(epsilon, int | float) and epsilon >= 0):
        raise ArgumentError(f"epsilon must be a number, 0 or more, got {epsilon!r}.")


def layer_norm_reference(x: Array, weight: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    wide, weight, bias = map(at_least_float32, (x, weight, bias))
    centred = wide - jnp.mean(wide, -1, keepdims=True)
    variance = jnp.mean(jnp.square(centred), -1, keepdims=True)
    return (centred * lax.rsqrt(variance + epsilon) * weight + bias).astype(x.dtype)


@register_launcher(
    "maxjax.layer_norm", reference=layer_norm_reference, validate=_check_norm, parallel=slice(-1)
)
def layer_norm(
    x: Array, weight: Array, bias: Array, *, epsilon: float = 1e-5, interpret: bool
) -> Array:
    width = x.shape[-1]

    def compute(inside: Array, row: Array, weight: Array, bias: Array) -> Array:
        centred = jnp.where(inside, row - jnp.sum(row) / width, 0.0)
        return centred * lax.rsqrt(jnp.sum(centred * centred) / width + epsilon) * weight + bias

    return _map_rows(compute, x, weight, bias, interpret=interpret)


def rms_norm_reference(x: Array, weight: Array, *, epsilon: float | Array = 1e-6) -> Array:
    wide, weight = map(at_least_float32, (x, weight))
    mean_square = jnp.mean(jnp.square(wide), -1, keepdims=True)
    return (wide * lax.rsqrt(mean_square + epsilon) * weight).astype(x.dtype)


@register_launcher(
    "maxjax.rms_norm", reference=rms_norm_reference, validate=_check_norm, parallel=slice(-1)
)
def rms_norm(x: Array, weight: Array, *, epsilon: float = 1e-6, interpret: bool) -> Array:
    def compute(inside: Array, row: Array, weight: Array) -> Array:
        return row * lax.rsqrt(jnp.sum(row * row) / x.shape[-1] + epsilon) * weight

    return _map_rows(compute, x, weight, interpret=interpret)
