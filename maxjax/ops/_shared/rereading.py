"""Adds up in float32 the gradient of a narrow float that is read many times.

JAX would add in the float's own dtype, and in bfloat16 a sum of ones stops at 256.
"""

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec

import jax
import jax.numpy as jnp
from jax import Array

from maxjax._kit.dtypes import at_least_float32, is_narrow
from maxjax._types.dim import Length
from maxjax.ops._shared.closures import on_arrays

_P = ParamSpec("_P")


def rereading(function: Callable[_P, Array]) -> Callable[_P, Array]:
    """Differentiates a function in float32, and leaves its value to be computed as it was."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> Array:
        plain, arrays = on_arrays(function, *args, **kwargs)
        if not any(is_narrow(x.dtype) for x in arrays):
            return plain(*arrays)
        differentiable = jax.custom_jvp(plain)

        @differentiable.defjvp
        def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
            result = differentiable(*primals)
            _, tangent = jax.jvp(
                plain, [*map(at_least_float32, primals)], [*map(at_least_float32, tangents)]
            )
            return result, tangent.astype(result.dtype)

        return differentiable(*arrays)

    return call


def spread(x: Array, shape: tuple[Length, ...]) -> Array:
    """`jnp.broadcast_to`, as a function that rereads."""
    return x if x.shape == shape else rereading(jnp.broadcast_to)(x, shape)
