"""Rounding to whole numbers, and to another dtype."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from maxjax._dispatch.define import elementwise
from maxjax._kit.dtypes import at_least_float32, check_real, is_complex, is_float
from maxjax._kit.roles import DTypeLike, Exact, Operand
from maxjax.errors import DTypeError


@elementwise
def floor(x: Operand) -> Array:
    """Rounds down, keeping the dtype.

    Example:
        >>> F.floor(jnp.array([-1.5, 0.5, 2.5, 2.75])).tolist()
        [-2.0, 0.0, 2.0, 2.0]
    """
    return _to_whole(jnp.floor, x)


@elementwise
def ceil(x: Operand) -> Array:
    """Rounds up, keeping the dtype.

    Example:
        >>> F.ceil(jnp.array([-1.5, 0.5, 2.5, 2.75])).tolist()
        [-1.0, 1.0, 3.0, 3.0]
    """
    return _to_whole(jnp.ceil, x)


@elementwise
def round(x: Operand) -> Array:
    """Rounds to the nearest whole number, ties to even, keeping the dtype.

    Example:
        >>> F.round(jnp.array([-1.5, 0.5, 2.5, 2.75])).tolist()
        [-2.0, 0.0, 2.0, 3.0]
    """
    return _to_whole(jnp.round, x)


@elementwise
def trunc(x: Operand) -> Array:
    """Rounds toward zero, keeping the dtype.

    Example:
        >>> F.trunc(jnp.array([-1.5, 0.5, 2.5, 2.75])).tolist()
        [-1.0, 0.0, 2.0, 2.0]
    """
    return _to_whole(jnp.trunc, x)


@elementwise
def cast(x: Exact, dtype: DTypeLike) -> Array:
    """Converts to another dtype.

    To bool is `x != 0`. A float becomes an integer by rounding toward zero: it stops at the ends
    of the range, and NaN gives 0. An integer that does not fit another wraps around. A complex
    number becomes real by losing its imaginary part.

    Example:
        >>> F.cast(jnp.array([-1.9, 0.5, 300.0]), DType.int8).tolist()
        [-1, 0, 127]
    """
    if dtype is None:
        raise DTypeError("dtype must be a dtype, such as DType.float32, got None.")
    if is_complex(x.dtype) and not is_complex(dtype):
        x = x != 0 if dtype == jnp.bool_ else x.real
    return x.astype(dtype)


def _to_whole(rounding: Callable[[Array], Array], x: Array) -> Array:
    check_real(x=x)
    return rounding(at_least_float32(x)).astype(x.dtype) if is_float(x.dtype) else x
