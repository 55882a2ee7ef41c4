"""The ways in which a scatter combines updates with the elements at their coordinates.

The input and the updates have one dtype. Coordinates out of range are dropped.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxjax.ops._dtypes import check_real, is_inexact, widened

Coordinates = tuple[Any, ...]


def replace(input: Array, at: Coordinates, updates: Array) -> Array:
    return input.at[at].set(updates, mode="drop")


def add(input: Array, at: Coordinates, updates: Array) -> Array:
    if input.dtype == jnp.bool_:
        return maximum(input, at, updates)
    return widened(input).at[at].add(widened(updates), mode="drop").astype(input.dtype)


def maximum(input: Array, at: Coordinates, updates: Array) -> Array:
    check_real(input=input)
    return input.at[at].max(updates, mode="drop")


def minimum(input: Array, at: Coordinates, updates: Array) -> Array:
    check_real(input=input)
    return input.at[at].min(updates, mode="drop")


def multiply(input: Array, at: Coordinates, updates: Array) -> Array:
    if input.dtype == jnp.bool_:
        return minimum(input, at, updates)
    if not is_inexact(input.dtype):
        return input.at[at].multiply(updates, mode="drop")
    return _multiply(widened(input), at, widened(updates)).astype(input.dtype)


@jax.custom_jvp
def _multiply(input: Array, at: Coordinates, updates: Array) -> Array:
    return input.at[at].multiply(updates, mode="drop")


@_multiply.defjvp
def _multiply_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """JAX has no derivative for repeated coordinates.

    That for an update is the product of the others. Division gives it, once zeros are set aside.
    """
    (input, at, updates), (input_dot, _, updates_dot) = primals, tangents

    def totals(values: Array) -> Array:
        return add(jnp.zeros(input.shape, values.dtype), at, values)

    is_zero = updates == 0
    nonzero = jnp.where(is_zero, 1, updates)
    zero_count = totals(is_zero.astype(jnp.int32))
    result = _multiply(input, at, updates)
    by_input = _multiply(jnp.ones_like(input), at, updates) * input_dot
    by_nonzero = result * totals(jnp.where(is_zero, 0, updates_dot / nonzero))
    beside_zero = jnp.where(zero_count == 1, _multiply(input, at, nonzero), 0)
    by_zero = beside_zero * totals(jnp.where(is_zero, updates_dot, 0))
    return result, by_input + by_nonzero + by_zero
