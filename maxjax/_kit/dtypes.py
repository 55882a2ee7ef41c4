"""The dtype rules that ops share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from maxjax._types.arrays import Shaped
from maxjax.errors import DTypeError


def is_integer(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.integer)


def is_float(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def is_complex(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def is_inexact(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_narrow(dtype: np.dtype) -> bool:
    return is_float(dtype) and dtype.itemsize < 4


def allowed_dtype(dtype: Any) -> np.dtype:
    """Returns a 64-bit dtype, or its 32-bit twin where 64-bit types are off."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def index_dtype() -> np.dtype:
    return allowed_dtype(np.int64)


def common_dtype(*operands: Shaped) -> np.dtype:
    """Returns the dtype that arrays or `Spec`s promote to in JAX's lattice."""
    try:
        return jnp.result_type(*(x if isinstance(x, Array) else x.dtype for x in operands))
    except ValueError:  # 8-bit and 4-bit floats promote to nothing
        names = " and ".join(dict.fromkeys(x.dtype.name for x in operands))
        raise DTypeError(f"{names} have no common dtype.\nCast them with F.cast.") from None


def promote(*operands: Array) -> list[Array]:
    """Casts operands to their common dtype."""
    if len({x.dtype for x in operands}) == 1:
        return list(operands)
    dtype = common_dtype(*operands)
    return [x.astype(dtype) for x in operands]


def as_float(x: Array) -> Array:
    """Casts integers and bools to float32, as float-valued functions do."""
    return x if is_inexact(x.dtype) else x.astype(jnp.float32)


def at_least_float32(x: Array) -> Array:
    """Casts floats narrower than 32 bits to float32, to compute or accumulate in."""
    return x.astype(jnp.float32) if is_narrow(x.dtype) else x


def precision() -> lax.Precision | None:
    """Returns true float32 for products, unless the user chose a precision."""
    return lax.Precision.HIGHEST if jax.default_matmul_precision.value is None else None


def check_real(**operands: Shaped) -> None:
    for name, x in operands.items():
        if is_complex(x.dtype):
            raise DTypeError(f"{name} must be real, got {x.dtype}.")


def check_integer(**operands: Shaped) -> None:
    for name, x in operands.items():
        if not is_integer(x.dtype):
            raise DTypeError(
                f"{name} must hold integers, got {x.dtype}.\n"
                "Give it dtype=DType.int64 when making it, or use F.cast."
            )


def check_bool(**operands: Shaped) -> None:
    for name, x in operands.items():
        if x.dtype != jnp.bool_:
            raise DTypeError(f"{name} must be bool, got {x.dtype}.\nCompare it first: x != 0.")
