"""Derivatives written by hand, where JAX has none or its own go wrong."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero


def with_slopes(function: Callable[..., Array], *slopes: Callable[..., Array]) -> Any:
    """Gives an elementwise function a partial derivative for each operand.

    Only those of operands that move are computed, so the others cost nothing and may be infinite.
    """

    def jvp(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Any]:
        moving = [pair for pair in zip(slopes, tangents, strict=True) if _moves(pair[1])]
        return differentiable(*primals), sum(slope(*primals) * step for slope, step in moving)

    differentiable = jax.custom_jvp(function)
    differentiable.defjvp(jvp, symbolic_zeros=True)
    return differentiable


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero)
