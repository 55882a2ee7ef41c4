"""The arithmetic of `arange`: its length, from numbers, dims or tensors, and its values."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.checks import require
from maxjax._kit.dtypes import (
    allowed_dtype,
    at_least_float32,
    check_real,
    index_dtype,
    is_float,
    is_inexact,
)
from maxjax._kit.shapes import as_size, check_rank, is_static, is_tensor
from maxjax.dtype import DType
from maxjax.errors import ArgumentError
from maxjax.ops._shared.numbers import as_element, check_fits


def known_length(start: Any, stop: Any, step: Any) -> Any:
    """Returns the length as an int or a dim, or None if it takes a run to find it."""
    bounds = start, stop, step
    if any(map(is_tensor, bounds)):
        return None
    floats = [bound for bound in bounds if isinstance(bound, float)]
    if not all(map(math.isfinite, floats)):
        raise ArgumentError(f"start, stop and step must be finite, got {start}, {stop} and {step}.")
    if floats and all(isinstance(bound, int | float) for bound in bounds):
        return max(math.ceil((stop - start) / step), 0)
    if not all(bound.is_integer() for bound in floats):
        return None
    start, stop, step = (int(bound) if isinstance(bound, float) else bound for bound in bounds)
    if is_static(step) and step < 0:
        start, stop, step = stop, start, -step
    length = as_size((stop - start + step - 1) // step)
    return max(length, 0) if is_static(length) else length


def as_elements(start: Any, step: Any, length: int, dtype: DType) -> tuple[Any, Any]:
    """Returns a start and a step as operands, once the values are known to fit the dtype."""
    if not (isinstance(start, int | float) and isinstance(step, int | float)):
        return start, step
    if length == 0:
        return 0, 1
    check_fits("start", start, dtype)
    check_fits("the last value", start + (length - 1) * step, dtype)
    if dtype.is_integral() and isinstance(start, int) and isinstance(step, int):
        return as_element("start", start, dtype), step if length > 1 else 1
    return float(start), float(step)


def measured_length(start: Array, stop: Array, step: Array) -> Array:
    check_rank(0, start=start, stop=stop, step=step)
    check_real(start=start, stop=stop, step=step)
    require(step != 0, "step must not be 0.", error=ArgumentError)
    floats = [
        at_least_float32(bound).dtype for bound in (start, stop, step) if is_float(bound.dtype)
    ]
    # The narrowest float decides, as in NumPy: in float64, a float32 0.3 / 0.1 exceeds 3.
    dtype = min(floats, key=lambda dtype: dtype.itemsize, default=index_dtype())
    start, stop, step = (bound.astype(dtype) for bound in (start, stop, step))
    length = jnp.ceil((stop - start) / step) if floats else -((start - stop) // step)
    require(jnp.isfinite(length), "start, stop and step must be finite.", error=ArgumentError)
    return jnp.maximum(length, 0).astype(index_dtype())


def progression(start: Array, step: Array, length: Any, dtype: Any) -> Array:
    """Returns `start + i * step`: in integers if all are, and otherwise in the widest float."""
    is_whole = not any(map(is_inexact, (start.dtype, step.dtype, dtype)))
    wide = index_dtype() if is_whole else allowed_dtype(jnp.float64)
    return (start.astype(wide) + lax.iota(wide, length) * step.astype(wide)).astype(dtype)
