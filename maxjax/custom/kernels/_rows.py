"""What the kernels that work on one row at a time share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from maxjax._kit.dtypes import at_least_float32, is_float
from maxjax._kit.shapes import check_min_rank, show
from maxjax.custom._backends import THREADS, launch
from maxjax.errors import DTypeError, ShapeError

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


def map_rows(compute: Callable[..., Array], x: Array, *vectors: Array, interpret: bool) -> Array:
    """Launches `compute(inside, row, *vectors)` for each row of `x`, in float32 at least.

    A row comes padded with zeros to a multiple of `THREADS`. `inside` is false there.
    """
    if x.size == 0:
        return x
    width = x.shape[-1]
    if width > _WIDEST_ROW:
        raise NotImplementedError(f"a row of {width} is longer than {_WIDEST_ROW}.")
    padding = -width % THREADS

    def kernel(step: Sequence[Array], x_ref: Any, *refs: Any) -> None:
        (row,), (*vector_refs, out_ref) = step, refs
        inside = jnp.arange(width + padding, dtype=jnp.int32) < width
        loaded = map(at_least_float32, [x_ref[row], *(ref[...] for ref in vector_refs)])
        out_ref[row] = compute(inside, *loaded).astype(x.dtype)

    rows = jnp.pad(x.reshape(-1, width), [(0, 0), (0, padding)])
    operands = [rows, *(jnp.pad(vector, (0, padding)) for vector in vectors)]
    (result,) = launch(kernel, operands, [rows], grid=(len(rows),), interpret=interpret)
    return result[:, :width].reshape(x.shape)
