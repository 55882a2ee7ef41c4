"""Narrow floats kept as their bits.

XLA's CPU backend widens a whole bfloat16 or float8 array to update a part of it, so a buffer of
those types is stored as unsigned integers, which it updates in place.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from maxjax.dtype import DType

_PACKED_DTYPES = frozenset(d.dtype for d in DType if d.is_float8() or d is DType.bfloat16)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    bits: Array
    dtype: np.dtype = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.bits.shape

    @property
    def aval(self) -> Any:
        return self.bits.aval, self.dtype

    @property
    def sharding(self) -> Any:
        return self.bits.sharding


def needs_packing(x: Array | Packed) -> bool:
    return not isinstance(x, Packed) and x.dtype in _PACKED_DTYPES


def pack(x: Any) -> Any:
    """Returns the form in which `x` is updated in place."""
    if not needs_packing(x):
        return x
    return Packed(lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}"), x.dtype)


def unpack(x: Any) -> Array:
    return lax.bitcast_convert_type(x.bits, x.dtype) if isinstance(x, Packed) else x


def in_form_of(like: Any, x: Any) -> Any:
    return pack(x) if isinstance(like, Packed) else unpack(x)
