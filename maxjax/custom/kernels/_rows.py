"""What the kernels that work on one row at a time share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxjax.custom._tiling import next_power_of_two
from maxjax.errors import DTypeError, ShapeError
from maxjax.ops._dtypes import is_float, widened
from maxjax.ops._shapes import check_min_rank, show

# A row has to fit in the registers of one thread block.
_WIDEST_ROW = 2**15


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

    Triton's sizes are powers of two, so a row comes padded with zeros. `inside` is false there.
    """
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import triton

    if x.size == 0:
        return x
    width = x.shape[-1]
    if width > _WIDEST_ROW:
        raise NotImplementedError(f"a row of {width} is longer than {_WIDEST_ROW}.")
    padded = next_power_of_two(width)

    def kernel(*refs: Any) -> None:
        inside = jnp.arange(padded) < width
        loaded = (widened(triton.load(ref, mask=inside, other=0.0)) for ref in refs[:-1])
        triton.store(refs[-1], compute(inside, *loaded).astype(x.dtype), mask=inside)

    rows = x.reshape(-1, width)
    row_spec = pl.BlockSpec((None, padded), lambda row: (row, 0))
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(rows.shape, x.dtype),
        grid=(len(rows),),
        in_specs=[row_spec, *[pl.BlockSpec((padded,), lambda row: (0,))] * len(vectors)],
        out_specs=row_spec,
        compiler_params=triton.CompilerParams(num_warps=min(max(padded // 256, 1), 16)),
        interpret=interpret,
    )(rows, *vectors).reshape(x.shape)
