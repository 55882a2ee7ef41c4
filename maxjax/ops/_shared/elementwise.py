"""The shape and dtype rules that elementwise ops share.

Operands are passed by keyword, so that errors can name them, and reach `function` in order.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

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
