"""Ops on bools. Numbers are refused, so that none is mistaken for a bitwise op."""

import jax.numpy as jnp
from jax import Array

from maxjax._dispatch.define import elementwise
from maxjax._kit.dtypes import check_bool, promote
from maxjax._kit.roles import Mask, Operand
from maxjax.ops._shared.elementwise import broadcast


@elementwise
def logical_and(lhs: Mask, rhs: Mask) -> Array:
    """Returns where both bool operands are true.

    Example:
        >>> F.logical_and(jnp.array([True, False]), True).tolist()
        [True, False]
    """
    check_bool(lhs=lhs, rhs=rhs)
    return jnp.logical_and(*broadcast(lhs=lhs, rhs=rhs))


@elementwise
def logical_or(lhs: Mask, rhs: Mask) -> Array:
    """Returns where either bool operand is true.

    Example:
        >>> F.logical_or(jnp.array([True, False]), True).tolist()
        [True, True]
    """
    check_bool(lhs=lhs, rhs=rhs)
    return jnp.logical_or(*broadcast(lhs=lhs, rhs=rhs))


@elementwise
def logical_xor(lhs: Mask, rhs: Mask) -> Array:
    """Returns where exactly one bool operand is true.

    Example:
        >>> F.logical_xor(jnp.array([True, False]), True).tolist()
        [False, True]
    """
    check_bool(lhs=lhs, rhs=rhs)
    return jnp.logical_xor(*broadcast(lhs=lhs, rhs=rhs))


@elementwise
def logical_not(x: Mask) -> Array:
    """Returns where a bool operand is false.

    Example:
        >>> F.logical_not(jnp.array([True, False])).tolist()
        [False, True]
    """
    check_bool(x=x)
    return ~x


@elementwise
def where(condition: Mask, x: Operand, y: Operand) -> Array:
    """Returns `x` where a bool condition is true, and `y` elsewhere.

    All three broadcast, and the result has the common dtype of `x` and `y`.

    Example:
        >>> F.where(jnp.array([True, False]), jnp.array([1, 2]), -1).tolist()
        [1, -1]
    """
    check_bool(condition=condition)
    condition, x, y = broadcast(condition=condition, x=x, y=y)
    x, y = promote(x, y)
    return jnp.where(condition, x, y)
