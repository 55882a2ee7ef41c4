"""Products with a vector, without the request for full precision that a CPU meets anyway.

Given that request, JAX 0.12.2 multiplies a matrix and a vector in a scalar loop.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from maxjax._kit.dtypes import at_least_float32, is_float, precision
from maxjax._kit.portable import exporting
from maxjax._kit.shapes import is_static
from maxjax.ops._tuned._lowering import lowering


def _suits(product: Callable[..., Array], free_sizes: Sequence[int], *arrays: Array) -> bool:
    return (
        (jax.__version_info__ >= (0, 12, 2) or exporting.get())  # a later JAX may load it
        and jax.default_matmul_precision.value in (None, "highest", "float32")
        and is_float(arrays[0].dtype)
        and any(not is_static(size) or size == 1 for size in free_sizes)
        and any(not is_static(x.size) or x.size >= 2**13 for x in arrays)
    )


@lowering(_suits, any_arrays=True)
def _by_default_precision(
    product: Callable[..., Array], free_sizes: Sequence[int], *arrays: Array
) -> Array:
    with jax.default_matmul_precision("default"):
        return product(*arrays)


@_by_default_precision
def multiply(product: Callable[..., Array], free_sizes: Sequence[int], *arrays: Array) -> Array:
    """Calls a function that multiplies matrices, whose counts of rows and columns are given."""
    return product(*arrays)


def matmul(lhs: Array, rhs: Array) -> Array:
    """`jnp.matmul` in true float32, which 16-bit floats give too."""

    def product(lhs: Array, rhs: Array) -> Array:
        dtype = at_least_float32(lhs).dtype
        return jnp.matmul(lhs, rhs, precision=precision(), preferred_element_type=dtype)

    rows, columns = lhs.shape[-2] if lhs.ndim > 1 else 1, rhs.shape[-1] if rhs.ndim > 1 else 1
    return multiply(product, (rows, columns), lhs, rhs)


def tensordot(lhs: Array, rhs: Array, lhs_axes: Sequence[int], rhs_axes: Sequence[int]) -> Array:
    """`jnp.tensordot`, likewise."""

    def product(lhs: Array, rhs: Array) -> Array:
        axes, dtype = (lhs_axes, rhs_axes), at_least_float32(lhs).dtype
        return jnp.tensordot(lhs, rhs, axes, precision=precision(), preferred_element_type=dtype)

    free_sizes = [math.prod(other_sizes(lhs, lhs_axes)), math.prod(other_sizes(rhs, rhs_axes))]
    return multiply(product, free_sizes, lhs, rhs)


def other_sizes(x: Array, axes: Sequence[int]) -> list[int]:
    return [size for axis, size in enumerate(x.shape) if axis not in axes]
