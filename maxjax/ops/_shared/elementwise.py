"""What elementwise ops share: shape and dtype rules, and derivatives written by hand.

Operands are passed by keyword, so that errors can name them, and reach `function` in order.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from maxjax._kit.dtypes import as_float, at_least_float32, check_real, promote
from maxjax._kit.shapes import broadcast_shapes
from maxjax.ops._shared.rereading import spread
from maxjax.ops._shared.sharding import sharded_alike


def broadcast(**operands: Array) -> list[Array]:
    """Gives operands one shape, and one sharding."""
    shape = broadcast_shapes(**{name: x.shape for name, x in operands.items()})
    return sharded_alike(*(spread(x, shape) for x in operands.values()))


def aligned(**operands: Array) -> list[Array]:
    """Gives operands one shape and one dtype."""
    return promote(*broadcast(**operands))


def in_common_dtype(function: Callable[..., Array], /, **operands: Array) -> Array:
    """Applies a function of numbers and gives the result the operands' common dtype.

    Bools count as 0 and 1, and a result other than 0 is true. Narrow floats are rounded once.
    """
    arrays = aligned(**operands)
    dtype = arrays[0].dtype
    numbers = [x.astype(jnp.uint8) if dtype == jnp.bool_ else at_least_float32(x) for x in arrays]
    return function(*numbers).astype(dtype)


def float_valued(function: Callable[..., Array], /, **operands: Array) -> Array:
    """Applies a function of floats or complex numbers. Integers and bools give float32."""
    arrays = [as_float(x) for x in aligned(**operands)]
    return function(*map(at_least_float32, arrays)).astype(arrays[0].dtype)


def real_valued(function: Callable[..., Array], /, **operands: Array) -> Array:
    """`float_valued`, for a function that is not defined on complex numbers."""
    check_real(**operands)
    return float_valued(function, **operands)


def with_slopes(
    function: Callable[..., Array], *slopes: Callable[..., Array]
) -> Callable[..., Array]:
    """Gives an elementwise function a partial derivative for each operand.

    Only those of operands that move are computed, so the others cost nothing and may be infinite.
    """

    def jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Any]:
        pairs = zip(slopes, tangents, strict=True)
        moving = [(slope, step) for slope, step in pairs if not isinstance(step, SymbolicZero)]
        return differentiable(*primals), sum(slope(*primals) * step for slope, step in moving)

    differentiable = jax.custom_jvp(function)
    differentiable.defjvp(jvp, symbolic_zeros=True)
    return differentiable
