"""`Tensor`, and the default dtype and device of new ones."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Coroutine, Generator, Iterator, Sequence
from typing import Any, Self, TypeAlias

import jax
import numpy as np

from maxjax._dispatch import mode
from maxjax._dispatch.calls import Symbol
from maxjax._dispatch.handles import (
    Handle,
    is_mutable,
    new_tensor,
    register_result_type,
    storage_of,
    unwrapped,
    view,
)
from maxjax._dispatch.lazy import LazySymbol
from maxjax._dispatch.storage import Storage
from maxjax._kit.packed import Packed
from maxjax._kit.shapes import is_tensor
from maxjax._tensor.display import format_values, panel, tensor_summary
from maxjax._tensor.encodings import noted_encoding, with_encoding
from maxjax._tensor.interchange import Readable, import_array
from maxjax._tensor.operators import Operators
from maxjax._types.arrays import ArrayLike, TensorLike
from maxjax._types.defaults import default_device, default_dtype, defaults, defaults_like
from maxjax._types.device import DeviceLike, DeviceRef
from maxjax._types.dim import DimLike, limits_reached
from maxjax._types.habits import explains_bad_calls
from maxjax._types.shape import ShapeLike
from maxjax._types.tensor_type import TensorType, Type
from maxjax.driver import Buffer
from maxjax.dtype import DType, DTypeLike
from maxjax.errors import DTypeError, UsageError
from maxjax.ops import arithmetic, creation, indexing, joining, placement, shaping

__all__ = [
    "NestedArray",
    "Number",
    "Tensor",
    "TensorType",
    "default_device",
    "default_dtype",
    "defaults",
    "defaults_like",
]

Number: TypeAlias = int | float | np.number
NestedArray: TypeAlias = Sequence["Number | NestedArray"]

# What a tensor holds, unless JAX's pytree functions have put something else in its leaf.
_VALUES = (Symbol, Packed, jax.Array, np.ndarray)


class Tensor(Operators, Readable):
    """An array of numbers on a device. It is a pytree over one `jax.Array`.

    Args:
        data: An array, which keeps its dtype and is copied unless it is JAX's; or a number or
            nested lists, which take the default dtype whatever they hold.
        storage: In place of `data`, a `Buffer` whose memory and later writes are shared.

    Example:
        >>> Tensor([[1, 2], [3, 4]], device=DeviceRef.CPU()) / 2
        Tensor([0.5   1
                1.5   2], dtype=DType.float32, device=Device(type=cpu,id=0))
    """

    __slots__ = ()
    __hash__ = object.__hash__

    @explains_bad_calls
    def __init__(
        self,
        data: TensorLike | None = None,
        *,
        dtype: DTypeLike | None = None,
        device: DeviceLike | None = None,
        storage: Buffer | None = None,
    ) -> None:
        if (data is None) == (storage is None):
            raise UsageError("Tensor needs either data or storage, and not both.")
        given: Any = unwrapped(data) if storage is None else storage
        if dtype is not None and is_tensor(given) and DType(given.dtype) != DType(dtype):
            raise DTypeError(
                f"Tensor keeps an array's dtype, {DType(given.dtype).name}, but dtype is "
                f"{DType(dtype).name}.\nUse Tensor(array).cast(dtype)."
            )
        if storage is None:
            dtype = None if is_tensor(given) else dtype
            self._storage = storage_of(mode.giving_tensors(placement.constant, data, dtype, device))
        elif isinstance(storage, Buffer):
            self._storage = storage_of(storage.to(device or storage.device))
        else:
            raise UsageError(f"storage must be a Buffer, got {type(storage).__name__}.")

    @classmethod
    def constant(
        cls, value: TensorLike, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
    ) -> Tensor:
        """Deprecated, as in MAX: call `Tensor(value)`."""
        warnings.warn("use Tensor(value), not Tensor.constant", DeprecationWarning, stacklevel=2)
        return Tensor(value, dtype=dtype, device=device)

    @classmethod
    @explains_bad_calls
    def full(
        cls,
        shape: ShapeLike,
        value: TensorLike,
        *,
        dtype: DTypeLike | None = None,
        device: DeviceLike | None = None,
    ) -> Tensor:
        """Returns a tensor with one value throughout."""
        return mode.giving_tensors(creation.full, shape, value, dtype=dtype, device=device)

    @classmethod
    @explains_bad_calls
    def zeros(
        cls, shape: ShapeLike, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
    ) -> Tensor:
        return mode.giving_tensors(creation.zeros, shape, dtype=dtype, device=device)

    @classmethod
    @explains_bad_calls
    def ones(
        cls, shape: ShapeLike, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
    ) -> Tensor:
        return mode.giving_tensors(creation.ones, shape, dtype=dtype, device=device)

    @classmethod
    def full_like(cls, input: ArrayLike | Type | jax.ShapeDtypeStruct, value: TensorLike) -> Tensor:
        """As `full`, with the type of a tensor or a `TensorType`."""
        return mode.giving_tensors(creation.full_like, input, value)

    @classmethod
    def zeros_like(cls, input: ArrayLike | Type | jax.ShapeDtypeStruct) -> Tensor:
        """As `zeros`, with the type of a tensor or a `TensorType`."""
        return mode.giving_tensors(creation.zeros_like, input)

    @classmethod
    def ones_like(cls, input: ArrayLike | Type | jax.ShapeDtypeStruct) -> Tensor:
        """As `ones`, with the type of a tensor or a `TensorType`."""
        return mode.giving_tensors(creation.ones_like, input)

    @classmethod
    def arange(
        cls,
        start: TensorLike = 0,
        stop: TensorLike | None = None,
        step: TensorLike = 1,
        out_dim: DimLike | None = None,
        *,
        dtype: DTypeLike | None = None,
        device: DeviceLike | None = None,
    ) -> Tensor:
        """As `F.arange`, but a lone argument is the stop."""
        bounds = (0, start) if stop is None else (start, stop)
        return mode.giving_tensors(
            creation.arange, *bounds, step, out_dim, dtype=dtype, device=device
        )

    @classmethod
    def range_like(cls, type: TensorType) -> Tensor:
        """Returns a tensor of that type that counts from 0 along its last axis."""
        counts = cls.arange(type.shape[-1], dtype=type.dtype, device=type.device)
        return counts.broadcast_to(type.shape)

    @classmethod
    def from_dlpack(cls, array: ArrayLike) -> Tensor:
        """Returns a tensor that may share an array's memory. Stores never reach the array."""
        if isinstance(array, Tensor):
            return array
        storage = import_array(array)
        storage.trace = storage.trace if isinstance(array, Handle) else mode.current_trace()
        return new_tensor(storage)

    @classmethod
    def from_graph_value(cls, value: ArrayLike) -> Tensor:
        """Returns a graph's value as a tensor. Stores to it reach a `BufferValue`."""
        if not isinstance(value, Handle):
            raise UsageError(f"from_graph_value needs a graph value, got {type(value).__name__}.")
        return new_tensor(storage_of(value)) if is_mutable(value) else Tensor(value)

    @property
    def real(self) -> bool:
        """Whether the values have been computed."""
        value = self._storage.value
        return value.real if isinstance(value, LazySymbol) else not isinstance(value, Symbol)

    @property
    def realize(self) -> Coroutine[object, None, Tensor]:
        """An awaitable that computes a lazy tensor, and returns it."""

        async def computed() -> Tensor:
            self._storage.read()
            return self

        return computed()

    def __await__(self) -> Generator[object, None, Tensor]:
        return self.realize.__await__()

    @property
    def driver_tensor(self) -> Buffer:
        """The `Buffer` that holds the values of a real tensor."""
        if not self.real:
            raise UsageError("a tensor has no Buffer until it is real.\nUse `await tensor`.")
        self._storage.read()
        return view(Buffer, self._storage)

    def num_elements(self) -> int:
        return math.prod(map(int, self._sizes))

    @explains_bad_calls
    def to(self, device: DeviceLike) -> Self:
        """Returns the tensor on a device: this one, if it is there already."""
        is_there = self.real and placement.is_on(self, DeviceRef.from_device(device))
        return self if is_there else super().to(device)

    def cast(self, dtype: DTypeLike) -> Self:
        """Returns the tensor in a dtype: this one, if it is real and has it already."""
        return self if self.real and DType(dtype) is self.dtype else super().cast(dtype)

    @explains_bad_calls
    def transpose(self, dim1: int, dim2: int) -> Self:
        """As `F.transpose`."""
        return self._apply(shaping.transpose, self, dim1, dim2)

    @explains_bad_calls
    def split(self, split_size_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
        """As `F.split`."""
        return mode.giving_tensors(joining.split, self, split_size_or_sections, axis)

    @explains_bad_calls
    def clip(self, *, min: TensorLike | None = None, max: TensorLike | None = None) -> Self:
        """Raises values to `min`, then lowers them to `max`."""
        x = self if min is None else self._apply(arithmetic.elementwise_max, self, min)
        return x if max is None else self._apply(arithmetic.elementwise_min, x, max)

    def __setitem__(self, index: object, value: TensorLike) -> None:
        indexing.write(self, index, value)

    def __len__(self) -> int:
        if self.rank == 0:
            raise UsageError("a rank-0 tensor has no length, and cannot be iterated over.")
        return int(self._sizes[0])

    def __iter__(self) -> Iterator[Tensor]:
        # In a graph `a, b = x[:2]` takes two rows, and the run checks that they are there.
        count = limits_reached(self._sizes[0]) if self.rank else len(self)
        return map(self.__getitem__, range(count))

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if not (self.dtype.is_integral() or self.dtype is DType.bool):
            raise DTypeError(
                f"a tensor that counts or indexes must hold integers, got {self.dtype.name}.\n"
                "Give it dtype=DType.int64 when making it, or use int(x)."
            )
        return operator.index(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __copy__(self) -> Tensor:
        is_lazy = isinstance(self._storage.value, LazySymbol)  # and then so is the copy
        twin = new_tensor(Storage(self._storage.snapshot())) if is_lazy else Tensor(self)
        return with_encoding(twin, noted_encoding(self))

    def __deepcopy__(self, memo: object) -> Tensor:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        if not isinstance(leaf := self._storage.value, _VALUES):
            return _unflatten, (None, [leaf])
        if encoding := noted_encoding(self):
            return with_encoding, (Tensor(self), encoding)
        return Tensor, (self.to_numpy(),)

    def __repr__(self) -> str:
        value = self._storage.value
        if not isinstance(value, _VALUES):
            return f"Tensor({value!r})"
        if isinstance(value, jax.core.Tracer):
            return f"Tensor(<traced>, shape={self.shape}, dtype={self.dtype})"
        if not self.real:
            fields = f"shape={self.shape}, dtype={self.dtype}, device={self._device}"
            return f"Tensor(<unrealized>, {fields})"
        values = format_values(self._peek(), indent=len("Tensor("))
        return f"Tensor({values}, dtype={self.dtype}, device={self.device})"

    def _repr_html_(self) -> str | None:
        if not is_tensor(self._described) or isinstance(self._storage.value, jax.core.Tracer):
            return None
        values = format_values(self._peek(), indent=0) if self.real else "<unrealized>"
        return panel("Tensor", tensor_summary(self), values)


def _unflatten(_: None, leaves: Any) -> Tensor:
    """Pickles name this function."""
    (leaf,) = leaves
    # A Jacobian puts one tree in each leaf of another, and a tensor of a tensor is of no use.
    return leaf if type(leaf) is Tensor else new_tensor(Storage(leaf, trace=mode.current_trace()))


jax.tree_util.register_pytree_node(Tensor, lambda x: ((storage_of(x).share(),), None), _unflatten)
register_result_type(Tensor)
