"""Comparisons and tests of single values. Operands broadcast, and every result is bool."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from maxjax._dispatch.define import elementwise, op_with
from maxjax._kit.dtypes import at_least_float32, check_real, is_inexact, promote
from maxjax._kit.roles import Exact, Operand
from maxjax._kit.traits import PARALLEL
from maxjax.ops._shared.elementwise import broadcast


@op_with(widens=True, axes=PARALLEL, rowwise=True)
def equal(lhs: Operand, rhs: Operand) -> Array:
    """Returns where `lhs == rhs`, which is false if either is NaN.

    Example:
        >>> F.equal(jnp.array([1, 2, 3]), 2).tolist()
        [False, True, False]
    """
    return _compare(jnp.equal, lhs, rhs)


@op_with(widens=True, axes=PARALLEL, rowwise=True)
def not_equal(lhs: Operand, rhs: Operand) -> Array:
    """Returns where `lhs != rhs`, which is true if either is NaN.

    Example:
        >>> F.not_equal(jnp.array([1, 2, 3]), 2).tolist()
        [True, False, True]
    """
    return _compare(jnp.not_equal, lhs, rhs)


@op_with(widens=True, axes=PARALLEL, rowwise=True)
def greater(lhs: Operand, rhs: Operand) -> Array:
    """Returns where `lhs > rhs`, which is false if either is NaN.

    Example:
        >>> F.greater(jnp.array([1, 2, 3]), 2).tolist()
        [False, False, True]
    """
    check_real(lhs=lhs, rhs=rhs)
    return _compare(jnp.greater, lhs, rhs)


@op_with(widens=True, axes=PARALLEL, rowwise=True)
def greater_equal(lhs: Operand, rhs: Operand) -> Array:
    """Returns where `lhs >= rhs`, which is false if either is NaN.

    Example:
        >>> F.greater_equal(jnp.array([1, 2, 3]), 2).tolist()
        [False, True, True]
    """
    check_real(lhs=lhs, rhs=rhs)
    return _compare(jnp.greater_equal, lhs, rhs)


@op_with(widens=True, axes=PARALLEL, rowwise=True)
def less(lhs: Operand, rhs: Operand) -> Array:
    """Returns where `lhs < rhs`, which is false if either is NaN.

    Example:
        >>> F.less(jnp.array([1, 2, 3]), 2).tolist()
        [True, False, False]
    """
    check_real(lhs=lhs, rhs=rhs)
    return _compare(jnp.less, lhs, rhs)


@op_with(widens=True, axes=PARALLEL, rowwise=True)
def less_equal(lhs: Operand, rhs: Operand) -> Array:
    """Returns where `lhs <= rhs`, which is false if either is NaN.

    Example:
        >>> F.less_equal(jnp.array([1, 2, 3]), 2).tolist()
        [True, True, False]
    """
    check_real(lhs=lhs, rhs=rhs)
    return _compare(jnp.less_equal, lhs, rhs)


@op_with(widens=True, axes=PARALLEL, rowwise=True)
def approx_equal(lhs: Operand, rhs: Operand, tolerance: Exact = 1e-5) -> Array:
    """Returns where `|lhs - rhs| <= tolerance`.

    There is no relative term, and an infinity is not close to itself.

    Example:
        >>> F.approx_equal(jnp.array([1.0, 1.5, 2.0]), 1.0, tolerance=0.5).tolist()
        [True, True, False]
    """
    check_real(tolerance=tolerance)
    lhs, rhs, tolerance = broadcast(lhs=lhs, rhs=rhs, tolerance=tolerance)
    lhs, rhs = promote(lhs, rhs)
    if is_inexact(lhs.dtype):
        distance = jnp.abs(at_least_float32(lhs) - at_least_float32(rhs))
        return distance <= tolerance.astype(distance.dtype)
    # The distance between two integers may fit only the unsigned dtype of their width.
    unsigned = f"u{lhs.dtype.itemsize}"
    distance = jnp.maximum(lhs, rhs).astype(unsigned) - jnp.minimum(lhs, rhs).astype(unsigned)
    return _compare(jnp.less_equal, distance, at_least_float32(tolerance))


@elementwise
def is_nan(x: Operand) -> Array:
    """Returns where `x` is NaN.

    Example:
        >>> F.is_nan(jnp.array([1.0, -jnp.inf, jnp.nan])).tolist()
        [False, False, True]
    """
    check_real(x=x)
    return jnp.isnan(x)


@elementwise
def is_inf(x: Operand) -> Array:
    """Returns where `x` is inf or -inf.

    Example:
        >>> F.is_inf(jnp.array([1.0, -jnp.inf, jnp.nan])).tolist()
        [False, True, False]
    """
    check_real(x=x)
    return jnp.isinf(x)


@elementwise
def is_finite(x: Operand) -> Array:
    """Returns where `x` is neither infinite nor NaN.

    Example:
        >>> F.is_finite(jnp.array([1.0, -jnp.inf, jnp.nan])).tolist()
        [True, False, False]
    """
    check_real(x=x)
    return jnp.isfinite(x)


def _compare(relation: Callable[[Array, Array], Array], lhs: Array, rhs: Array) -> Array:
    lhs, rhs = broadcast(lhs=lhs, rhs=rhs)
    if {lhs.dtype.kind, rhs.dtype.kind} != {"i", "u"}:
        return relation(*promote(lhs, rhs))
    # No dtype holds both of the widest signed and unsigned integers, so the sign decides first.
    unsigned = f"u{max(lhs.dtype.itemsize, rhs.dtype.itemsize)}"
    return jnp.where(
        (lhs < 0) | (rhs < 0),
        relation(lhs >= 0, rhs >= 0),
        relation(lhs.astype(unsigned), rhs.astype(unsigned)),
    )
