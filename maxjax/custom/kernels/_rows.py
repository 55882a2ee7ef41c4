"""Softmax, layer norm and RMS norm over the last axis, reading each row once."""

import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, Ref, lax

from maxjax._kit.dtypes import at_least_float32, is_float
from maxjax._kit.shapes import check_min_rank, show
from maxjax.custom._backends import THREADS, launch
from maxjax.custom._registry import register_launcher
from maxjax.errors import ArgumentError, DTypeError, ShapeError

# A row has to fit in the registers of one thread block.
_WIDEST_ROW_BYTES = 2**16
# A row is held in pieces, so that its weights need registers for only one piece at a time.
_PIECE = 2**11

_Pieces = list[Array]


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


def _map_rows(
    normalize: Callable[[_Pieces, _Pieces], Iterable[Array]],
    x: Array,
    *vectors: Array,
    interpret: bool,
) -> Array:
    """Launches `normalize(inside, row)` for each row of `x`, in float32 at least.

    The first of `vectors` scales the result, and the second is added. A row comes padded with
    zeros to a multiple of `THREADS`. `inside` is false there.
    """
    if x.size == 0:
        return x
    width, widest = x.shape[-1], _WIDEST_ROW_BYTES // max(x.dtype.itemsize, 4)
    if width > widest:
        raise NotImplementedError(f"a row of {width} is longer than {widest}.")
    padding = -width % THREADS
    pieces = [slice(i, min(i + _PIECE, width + padding)) for i in range(0, width, _PIECE)]

    def kernel(step: Sequence[Array], x_ref: Ref, *refs: Ref) -> None:
        (row,), (*vector_refs, out_ref) = step, refs
        inside = [jnp.arange(p.stop - p.start, dtype=jnp.int32) < width - p.start for p in pieces]
        loaded = [at_least_float32(x_ref[row, piece]) for piece in pieces]
        for piece, result in zip(pieces, normalize(inside, loaded), strict=True):
            for apply, ref in zip((jnp.multiply, jnp.add), vector_refs, strict=False):
                result = apply(result, at_least_float32(ref[piece]))
            out_ref[row, piece] = result.astype(x.dtype)

    rows = jnp.pad(x.reshape(-1, width), [(0, 0), (0, padding)])
    operands = [rows, *(jnp.pad(vector, (0, padding)) for vector in vectors)]
    (result,) = launch(kernel, operands, [rows], grid=(len(rows),), interpret=interpret)
    return result[:, :width].reshape(x.shape)


def _sum(pieces: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, map(jnp.sum, pieces))


def _over_root_mean_square(row: _Pieces, width: int, epsilon: float) -> Iterable[Array]:
    factor = lax.rsqrt(_sum(piece * piece for piece in row) / width + epsilon)
    return (piece * factor for piece in row)


def softmax_reference(x: Array) -> Array:
    return jax.nn.softmax(at_least_float32(x)).astype(x.dtype)


@register_launcher(
    "maxjax.softmax", reference=softmax_reference, validate=check_rows, parallel=slice(-1)
)
def softmax(x: Array, *, interpret: bool) -> Array:
    def normalize(inside: _Pieces, row: _Pieces) -> Iterable[Array]:
        row = [jnp.where(*pair, -jnp.inf) for pair in zip(inside, row, strict=True)]
        peak = functools.reduce(jnp.maximum, map(jnp.max, row))
        weights = [jnp.exp(piece - peak) for piece in row]
        total = _sum(weights)
        return (piece / total for piece in weights)

    return _map_rows(normalize, x, interpret=interpret)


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

    def normalize(inside: _Pieces, row: _Pieces) -> Iterable[Array]:
        mean = _sum(row) / width
        centred = [
            jnp.where(own, piece - mean, 0.0) for own, piece in zip(inside, row, strict=True)
        ]
        return _over_root_mean_square(centred, width, epsilon)

    return _map_rows(normalize, x, weight, bias, interpret=interpret)


def rms_norm_reference(x: Array, weight: Array, *, epsilon: float | Array = 1e-6) -> Array:
    wide, weight = map(at_least_float32, (x, weight))
    mean_square = jnp.mean(jnp.square(wide), -1, keepdims=True)
    return (wide * lax.rsqrt(mean_square + epsilon) * weight).astype(x.dtype)


@register_launcher(
    "maxjax.rms_norm", reference=rms_norm_reference, validate=_check_norm, parallel=slice(-1)
)
def rms_norm(x: Array, weight: Array, *, epsilon: float = 1e-6, interpret: bool) -> Array:
    def normalize(inside: _Pieces, row: _Pieces) -> Iterable[Array]:
        return _over_root_mean_square(row, x.shape[-1], epsilon)

    return _map_rows(normalize, x, weight, interpret=interpret)
