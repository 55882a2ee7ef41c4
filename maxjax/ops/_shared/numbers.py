"""The Python numbers that a new tensor is made from."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxjax._kit.shapes import as_size, is_tensor
from maxjax._types.dim import Dim
from maxjax.dtype import DType
from maxjax.errors import ArgumentError, UsageError


def on_host(value: Any) -> Any:
    """Turns a NumPy or PyTorch array into numbers. Its values are known, even while tracing."""
    is_torch = hasattr(value, "requires_grad") and hasattr(value, "numpy")
    return value.tolist() if is_torch or isinstance(value, np.generic | np.ndarray) else value


def _plain(value: Any) -> Any:
    """Turns static dims, and scalars of NumPy and PyTorch, into Python's numbers."""
    if getattr(value, "ndim", None) == 0:
        return on_host(value)
    return as_size(value) if isinstance(value, Dim) else value


def as_number(argument: str, value: object) -> Any:
    """Returns a real Python number where the value is known, and otherwise a dim or a tensor."""
    value = _plain(value)
    if isinstance(value, str):
        return Dim(value)
    is_dim = isinstance(value, Dim) or jax.export.is_symbolic_dim(value)
    if isinstance(value, int | float) or is_dim or is_tensor(value):
        return value
    raise UsageError(f"{argument} must be a real number, a Dim or a rank-0 tensor, got {value!r}.")


@functools.cache
def _limits(dtype: DType) -> tuple[float, float]:
    if dtype is DType.bool:
        return 0, 1
    if dtype.is_integral():
        return jnp.iinfo(dtype.dtype).min, jnp.iinfo(dtype.dtype).max
    return float(jnp.finfo(dtype.dtype).min), float(jnp.finfo(dtype.dtype).max)


def check_fits(argument: str, number: float, dtype: DType) -> None:
    """Refuses a number that would wrap around, or an integer that would become infinite."""
    if isinstance(number, float) and not dtype.is_integral():
        return
    low, high = _limits(dtype)
    if not low - 1 < number < high + 1 and not low <= number <= high:
        raise ArgumentError(
            f"{argument} {number} does not fit {dtype.name}, which holds {low} to {high}.\n"
            "Pass a wider dtype."
        )


def as_element(argument: str, value: object, dtype: DType) -> object:
    """Returns an operand that holds a real number as `dtype` will. Anything else is left as is."""
    value = _plain(value)
    if not isinstance(value, int | float):
        return value
    check_fits(argument, value, dtype)
    return np.asarray(int(value), dtype.dtype) if dtype.is_integral() else float(value)
