"""The types of the values in a graph."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from maxjax._types import mlir
from maxjax._types.defaults import resolve_device
from maxjax._types.device import DeviceLike, DeviceRef
from maxjax._types.dim import Length, SymbolicDim
from maxjax._types.layouts import FilterLayout
from maxjax._types.shape import Shape, ShapeLike, shape_from
from maxjax.dtype import DType, DTypeLike
from maxjax.errors import CompileError, UsageError

_PLAIN = operator.attrgetter("_plain")


@dataclass(init=False, repr=False)
class Type:
    """What `TensorType` and `BufferType` share. Types compare and hash by value."""

    dtype: DType
    shape: Shape
    device: DeviceRef

    def __init__(
        self, dtype: DTypeLike, shape: ShapeLike, device: DeviceLike | None = None
    ) -> None:
        self.dtype = dtype if type(dtype) is DType else DType(dtype)
        self.shape = Shape(shape)
        self.device = resolve_device() if device is None else DeviceRef.from_device(device)
        if min(self.shape.static_dims, default=0) < 0:
            raise UsageError(
                f"a size cannot be negative, got shape {self.shape}.\n"
                'For a size that varies, use a name such as "batch".'
            )

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def parameters(self) -> Iterator[SymbolicDim]:
        """The symbolic dims that the shape depends on."""
        return self.shape.parameters

    def num_elements(self) -> int:
        """Returns the number of elements, which needs a static shape."""
        if not self.shape.is_static():
            raise CompileError(f"the number of elements in shape {self.shape} is not known.")
        return math.prod(self.shape.static_dims)

    def cast(self, dtype: DTypeLike) -> Self:
        """Returns this type with another dtype."""
        return type(self)(dtype, self.shape, self.device)

    def __hash__(self) -> int:
        return hash((self.dtype, len(self.shape), *map(_PLAIN, self.shape), self.device.id))

    def __repr__(self) -> str:
        name = type(self).__name__
        return f"{name}(dtype={self.dtype!r}, shape={self.shape!r}, device={self.device})"


class TensorType(Type):
    """The dtype, shape and device of a tensor, without its data. The device may be the default.

    Example:
        >>> from maxjax.graph import TensorType
        >>> TensorType(DType.int8, ["batch", 5], DeviceRef.CPU())
        TensorType(dtype=int8, shape=[Dim('batch'), Dim(5)], device=cpu:0)
    """

    def __init__(
        self,
        dtype: DTypeLike,
        shape: ShapeLike,
        device: DeviceLike | None = None,
        _layout: FilterLayout | None = None,
    ) -> None:
        super().__init__(dtype, shape, device)
        self._layout = _layout

    def as_buffer(self) -> BufferType:
        """Returns the mutable twin of this type."""
        return BufferType(self.dtype, self.shape, self.device)

    def to_mlir(self) -> Any:
        """Returns an MLIR `tensor` type, whose encoding keeps the dims, device and layout."""
        return mlir.write(self.dtype, self.shape, self.device, self._layout, mutable=False)

    @classmethod
    def from_mlir(cls, type: object) -> TensorType:
        """Returns the type that an MLIR `tensor` type stands for."""
        return cls(*mlir.read(type, mutable=False))


class BufferType(Type):
    """The type of a graph input that the graph may write to."""

    def as_tensor(self) -> TensorType:
        """Returns the immutable twin of this type."""
        return TensorType(self.dtype, self.shape, self.device)

    def to_mlir(self) -> Any:
        """Returns an MLIR `memref` type, whose memory space keeps the dims and device."""
        return mlir.write(self.dtype, self.shape, self.device, None, mutable=True)

    @classmethod
    def from_mlir(cls, type: object) -> BufferType:
        """Returns the type that an MLIR `memref` type stands for."""
        return cls(*mlir.read(type, mutable=True)[:3])


def type_from(dtype: DType, sizes: tuple[Length, ...], device: DeviceRef) -> TensorType:
    """Returns a value's type, without the checks that a caller's arguments need."""
    type = TensorType.__new__(TensorType)
    type.dtype, type.shape, type.device, type._layout = dtype, shape_from(sizes), device, None
    return type


def check_type(value: object, argument: str) -> Type:
    if not isinstance(value, Type):
        raise UsageError(
            f"{argument} must be a TensorType or a BufferType, got {type(value).__name__}.\n"
            "A tensor's type is `tensor.type`."
        )
    return value
