"""Element types."""

from __future__ import annotations

import builtins
import enum
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from maxjax.errors import DTypeError

__all__ = ["DType", "finfo"]


class DType(enum.Enum):
    """The type of a tensor's elements.

    `DType(x)` converts a name or a NumPy, JAX or torch dtype, and NumPy and JAX take a
    `DType` wherever they take one of their own.

    Example:
        >>> DType(np.float32), DType.bfloat16.size_in_bytes
        (float32, 2)
    """

    bool = "bool"
    int8 = "int8"
    int16 = "int16"
    int32 = "int32"
    int64 = "int64"
    uint8 = "uint8"
    uint16 = "uint16"
    uint32 = "uint32"
    uint64 = "uint64"
    float4_e2m1fn = "float4_e2m1fn"
    float8_e8m0fnu = "float8_e8m0fnu"
    float8_e4m3fn = "float8_e4m3fn"
    float8_e4m3fnuz = "float8_e4m3fnuz"
    float8_e5m2 = "float8_e5m2"
    float8_e5m2fnuz = "float8_e5m2fnuz"
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"
    float64 = "float64"
    complex64 = "complex64"
    complex128 = "complex128"

    def __init__(self, name: DTypeLike) -> None:
        self.dtype: np.dtype = jnp.dtype(str(name))  # NumPy and JAX look for this attribute

    def __eq__(self, other: object) -> builtins.bool:
        """A `DType` equals what NumPy's dtype does, such as `jnp.float16` and `"float16"`."""
        if isinstance(other, DType):
            return self is other
        return isinstance(other, np.dtype | type | str) and self.dtype == other

    def __hash__(self) -> int:
        return hash(self.dtype)

    @classmethod
    def _missing_(cls, value: Any) -> DType:
        try:
            is_torch = type(value).__module__ == "torch"
            name = str(value).removeprefix("torch.") if is_torch else jnp.dtype(value).name
            if value is not None:  # NumPy reads None as float64
                return cls[name]
        except (TypeError, KeyError):
            pass
        raise DTypeError(f"{value!r} is not a dtype; use one of {', '.join(cls.__members__)}.")

    def __repr__(self) -> str:
        return self.name

    @property
    def size_in_bits(self) -> int:
        """The width of one element."""
        return 4 if self is DType.float4_e2m1fn else 8 * self.dtype.itemsize

    @property
    def size_in_bytes(self) -> int:
        """The storage that one element takes."""
        return self.dtype.itemsize

    @property
    def align(self) -> int:
        """The alignment of an element, in bytes."""
        return self.dtype.alignment

    def is_integral(self) -> builtins.bool:
        """Whether this is a signed or unsigned integer type."""
        return self.dtype.kind in "iu"

    def is_signed_integral(self) -> builtins.bool:
        return self.dtype.kind == "i"

    def is_unsigned_integral(self) -> builtins.bool:
        return self.dtype.kind == "u"

    def is_float(self) -> builtins.bool:
        """Whether this is a real floating-point type."""
        return "float" in self.name

    def is_float8(self) -> builtins.bool:
        return self.name.startswith("float8")

    def is_half(self) -> builtins.bool:
        """Whether this is float16 or bfloat16."""
        return self in (DType.float16, DType.bfloat16)

    def to_numpy(self) -> np.dtype:
        """Returns NumPy's own dtype, which is uint8 for an 8-bit float.

        Raises:
            ValueError: For bfloat16 and float4, which NumPy lacks. `np.dtype(dtype)` gives
                JAX's extension type for them.
        """
        if self.is_float8():
            return np.dtype(np.uint8)
        if self in (DType.bfloat16, DType.float4_e2m1fn):
            raise DTypeError(f"NumPy has no {self.name}; np.dtype({self}) gives JAX's.")
        return self.dtype

    @classmethod
    def from_numpy(cls, dtype: DTypeLike) -> DType:
        return cls(dtype)

    def to_torch(self) -> Any:
        """Returns the torch dtype. Needs torch."""
        import torch

        if not hasattr(torch, self.name):
            raise DTypeError(f"torch has no {self.name}.")
        return getattr(torch, self.name)

    @classmethod
    def from_torch(cls, dtype: DTypeLike) -> DType:
        return cls(dtype)

    def finfo(self) -> finfo:
        """Returns the limits of a float type."""
        return finfo(self)


class TorchDType(Protocol):
    @property
    def is_floating_point(self) -> bool: ...


DTypeLike: TypeAlias = DType | jax.typing.DTypeLike | TorchDType


@dataclass(init=False)
class finfo:
    """The limits of a float type.

    Example:
        >>> finfo(DType.float16).max
        65504.0
    """

    dtype: DType
    bits: int
    eps: float
    max: float
    min: float
    tiny: float

    def __init__(self, dtype: DType) -> None:
        self.dtype = DType(dtype)
        if not self.dtype.is_float():
            raise DTypeError(f"finfo needs a float dtype, got {self.dtype.name}.")
        limits = jnp.finfo(self.dtype.dtype)
        self.bits = limits.bits
        self.eps, self.tiny = float(limits.eps), float(limits.tiny)
        self.max, self.min = float(limits.max), float(limits.min)
