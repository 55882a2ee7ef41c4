"""Hands a GPU 16-bit operands as they are. Its tensor cores add up their products in float32."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._kit.dtypes import at_least_float32, is_float, precision
from maxjax.ops._tuned._lowering import lowering

_Convolve = Callable[..., Array]  # takes two operands and `precision`


def is_half(dtype: np.dtype) -> bool:
    return is_float(dtype) and dtype.itemsize == 2


def as_factor(x: Array) -> Array:
    """Widens only the floats that are too narrow for `einsum`."""
    return x if is_half(x.dtype) else at_least_float32(x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def einsum(formula: str, lhs: Array, rhs: Array) -> Array:
    """Multiplies operands of one dtype, and gives float32 at least."""
    wide = at_least_float32(lhs).dtype
    return jnp.einsum(formula, lhs, rhs, precision=precision(), preferred_element_type=wide)


@functools.partial(einsum.defjvp, symbolic_zeros=True)
def _einsum_jvp(
    formula: str, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Each term has the operands' dtype, or a float32 cotangent would widen the other factor."""
    (lhs, rhs), result = primals, einsum(formula, *primals)
    terms = [
        jnp.einsum(formula, *factors, precision=precision()).astype(result.dtype)
        for factors in [(tangents[0], rhs), (lhs, tangents[1])]
        if not any(isinstance(x, jax.custom_derivatives.SymbolicZero) for x in factors)
    ]
    return result, functools.reduce(jnp.add, terms)


# On a CPU, JAX 0.10 runs the gradient of a convolution ten times slower if it lies in a branch.
@lowering(
    lambda convolve, x, filter: is_half(x.dtype),
    platform="cuda",
    any_arrays=True,
    plain_derivative=True,
)
def _in_own_dtype(convolve: _Convolve, x: Array, filter: Array) -> Array:
    """Rounds the result too: asked for a wider one, XLA would widen the operands."""
    return at_least_float32(convolve(x, filter, precision=precision()))


@_in_own_dtype
def widened(convolve: _Convolve, x: Array, filter: Array) -> Array:
    """Convolves in float32 at least. For 16-bit floats TF32 will do, which holds them exactly."""
    wanted = lax.Precision.HIGH if is_half(x.dtype) else precision()
    return convolve(at_least_float32(x), at_least_float32(filter), precision=wanted)
