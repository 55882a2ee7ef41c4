"""Narrow floats kept as their bits.

XLA's CPU backend widens a whole bfloat16 or float8 array to update a part of it, so a buffer of
those types is stored as unsigned integers, which it updates in place.
"""

from dataclasses import dataclass, field
from typing import TypeAlias, cast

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
    def shape(self) -> tuple[int, ...]:
        return self.bits.shape

    @property
    def aval(self) -> object:
        return self.bits.aval, self.dtype

    @property
    def sharding(self) -> jax.sharding.Sharding:
        return self.bits.sharding


Stored: TypeAlias = Array | Packed


def needs_packing(x: Stored) -> bool:
    return not isinstance(x, Packed) and x.dtype in _PACKED_DTYPES


def pack(x: Stored) -> Stored:
    """Returns the form in which `x` is updated in place."""
    if isinstance(x, Packed) or not needs_packing(x):
        return x
    return Packed(lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}"), x.dtype)


def unpack(x: Stored | np.ndarray) -> Array:
    return lax.bitcast_convert_type(x.bits, x.dtype) if isinstance(x, Packed) else cast(Array, x)


def in_form_of(like: Stored, x: Stored) -> Stored:
    return pack(x) if isinstance(like, Packed) else unpack(x)
