"""The ways in which a scatter combines updates with the elements at their coordinates.

The input and the updates have one dtype. Coordinates out of range are dropped.
"""

import math
from collections.abc import Callable
from types import EllipsisType

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.dtypes import at_least_float32, check_real, is_inexact
from maxjax._kit.shapes import is_static
from maxjax.ops._shared.rereading import rereading
from maxjax.ops._shared.sharding import partitioned, splits

Coordinates = tuple[Array | slice | EllipsisType, ...]
How = Callable[[Array, Coordinates, Array], Array]


def into(how: How, input: Array, at: Coordinates, updates: Array) -> Array:
    """Scatters updates that may be a view of the input, and keeps the input's sharding."""
    # Fused with a reshape that follows, JAX 0.10 updates in place what it is still reading.
    return lax.optimization_barrier(partitioned(splits(input), how, input, at, updates))


def replace(input: Array, at: Coordinates, updates: Array) -> Array:
    return input.at[at].set(updates, mode="drop")


def add(input: Array, at: Coordinates, updates: Array) -> Array:
    if input.dtype == jnp.bool_:
        return maximum(input, at, updates)
    totals = at_least_float32(input).at[at].add(at_least_float32(updates), mode="drop")
    return totals.astype(input.dtype)


@rereading  # its derivative counts the values that tie, which a narrow float cannot
def maximum(input: Array, at: Coordinates, updates: Array) -> Array:
    check_real(input=input)
    return input.at[at].max(updates, mode="drop")


@rereading
def minimum(input: Array, at: Coordinates, updates: Array) -> Array:
    check_real(input=input)
    return input.at[at].min(updates, mode="drop")


def multiply(input: Array, at: Coordinates, updates: Array) -> Array:
    if input.dtype == jnp.bool_:
        return minimum(input, at, updates)
    if not is_inexact(input.dtype) or input.size == 0:
        return input.at[at].multiply(updates, mode="drop")
    return _multiply(at_least_float32(input), at, at_least_float32(updates)).astype(input.dtype)


@jax.custom_jvp
def _multiply(input: Array, at: Coordinates, updates: Array) -> Array:
    return input.at[at].multiply(updates, mode="drop")


@_multiply.defjvp
def _multiply_jvp(
    primals: tuple[Array, Coordinates, Array], tangents: tuple[Array, object, Array]
) -> tuple[Array, Array]:
    """JAX has no derivative for repeated coordinates."""
    (input, at, updates), (input_dot, _, updates_dot) = primals, tangents
    indexed, row = input.shape[: len(at)], input.shape[len(at) :]
    count = math.prod(indexed)
    targets = jnp.arange(count).reshape(indexed).at[at].get(mode="fill", fill_value=-1).ravel()
    rows, rows_dot = (x.reshape(targets.size, *row) for x in (updates, updates_dot))
    factors_dot = _slopes_of_products(rows, rows_dot, targets, count).reshape(input.shape)
    factors = _multiply(jnp.ones_like(input), at, updates)
    return _multiply(input, at, updates), factors * input_dot + input * factors_dot


def _slopes_of_products(rows: Array, rows_dot: Array, targets: Array, count: int) -> Array:
    """Returns the tangent of the product of the rows at each target. Negative ones are dropped.

    It differentiates running products of the sorted rows. That divides by nothing, so zeros and
    products that underflow are safe.
    """
    order = jnp.argsort(targets)
    targets = targets[order]
    labels = jnp.expand_dims(targets, range(1, rows.ndim))

    def join(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        (left_label, left_product), (label, product) = left, right
        return label, jnp.where(left_label == label, left_product, 1) * product

    def running_products(rows: Array) -> Array:
        pairs = (labels, rows[order])
        if is_static(targets.size):
            return lax.associative_scan(join, pairs)[1]
        # An associative scan needs to know its length.
        first = jax.tree.map(lambda x: jnp.ones_like(x, shape=x.shape[1:]), pairs)
        return lax.scan(lambda left, right: (join(left, right),) * 2, first, pairs)[1][1]

    _, slopes = jax.jvp(running_products, [rows], [rows_dot])
    is_last = targets != jnp.append(targets, -1)[1:]
    return jax.ops.segment_sum(slopes, jnp.where(is_last, targets, -1), count)
