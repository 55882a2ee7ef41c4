"""The values that flow through a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, Self, TypeAlias, cast, runtime_checkable

import numpy as np

from maxjax._dispatch import mode
from maxjax._dispatch.handles import Handle, storage_of, view
from maxjax._tensor.operators import Operators
from maxjax._types.arrays import DLPackArray, TensorLike
from maxjax._types.device import DeviceRef
from maxjax._types.dim import Dim
from maxjax._types.habits import ARRAY_HABITS, missing_attribute
from maxjax._types.shape import Shape
from maxjax._types.tensor_type import BufferType
from maxjax.driver import Buffer
from maxjax.dtype import DType
from maxjax.errors import ArgumentError, UsageError
from maxjax.ops import indexing, placement, shaping, stores
from maxjax.ops.printing import print_tensor
from maxjax.tensor import Tensor

_UNREADABLE = "A graph's value is symbolic: make it an output, and read the model's result."
_HABITS = ARRAY_HABITS | dict.fromkeys(["item", "numpy", "to_numpy", "tolist"], _UNREADABLE)


def _not_an_array(library: str) -> ArgumentError:
    """Not a `TypeError`, which JAX would catch and reword."""
    return ArgumentError(
        f"a graph's value is symbolic, so {library} cannot read it.\n"
        "Inside a graph, use the ops of F, or wrap a JAX function in F.from_jax."
    )


class Value(Handle):
    """The base of `TensorValue` and `BufferValue`."""

    __slots__ = ()

    @property
    def device(self) -> DeviceRef:
        """Where the value will be."""
        return self._device

    @property
    def tensor(self) -> TensorValue:
        """This value, which must be a `TensorValue`."""
        if not isinstance(self, TensorValue):
            raise UsageError(f"{self!r} is not a TensorValue.\nRead a buffer with buffer[...].")
        return self

    @property
    def buffer(self) -> BufferValue:
        """This value, which must be a `BufferValue`."""
        if not isinstance(self, BufferValue):
            raise UsageError(f"{self!r} is not a BufferValue.\nDeclare it with a BufferType.")
        return self

    def print(self, label: str = "debug_tensor") -> None:
        """Prints the value when the model runs."""
        print_tensor(self, label)

    def __iter__(self) -> NoReturn:
        raise UsageError(f"a {type(self).__name__} cannot be iterated over.\nUse F.split.")

    def __bool__(self) -> bool:
        """True, so that `if bias:` means that there is one. A condition cannot be tested."""
        if self.dtype != DType.bool:
            return True
        raise UsageError(
            "a graph's condition is symbolic, so it is neither true nor false.\n"
            "Branch with F.where or F.cond, or test for a mask with `is not None`."
        )

    def __array__(self, dtype: object = None, copy: bool | None = None) -> np.ndarray:
        raise _not_an_array("NumPy")

    if not TYPE_CHECKING:  # or a type checker would accept any name

        def __getattr__(self, name: str) -> object:
            if name == "__jax_array__":  # JAX's jitted functions look this up, but never call it
                raise _not_an_array("JAX")
            return missing_attribute(self, name, _HABITS)

    def __repr__(self) -> str:
        fields = f"dtype={self.dtype!r}, shape={Shape(self._sizes)!r}, device={self.device}"
        return f"{type(self).__name__}({fields})"


class TensorValue(Value, Operators):
    """A tensor in a graph. It has the operators of `Tensor`, and cannot be stored into.

    Args:
        value: A tensor, a `Dim`, a `Shape`, or an object with a `__tensorvalue__` method.
    """

    __slots__ = ()
    _is_mutable = False

    def __init__(self, value: TensorValueLike) -> None:
        if hasattr(value, "__tensorvalue__"):
            value = value.__tensorvalue__()
        if isinstance(value, Dim | Shape):
            value = mode.giving_tensors(placement.constant, value, DType.int64, DeviceRef.CPU())
        if not isinstance(value, Operators):
            raise UsageError(
                f"TensorValue needs a tensor, a Dim or a Shape, got {type(value).__name__}.\n"
                "For numbers and arrays, use ops.constant."
            )
        self._storage = storage_of(mode.giving_tensors(placement.constant, value))

    def _apply(self, op: Callable[..., object], *args: object, **kwargs: object) -> Self:
        return cast(Self, view(TensorValue, storage_of(super()._apply(op, *args, **kwargs))))

    def transpose(self, dim_1: int, dim_2: int) -> Self:
        """As `F.transpose`."""
        return self._apply(shaping.transpose, self, dim_1, dim_2)


class BufferValue(Value):
    """Mutable storage in a graph: `buffer[index]` reads it, and `buffer[index] = x` writes it."""

    __slots__ = ()

    def __init__(self, value: BufferValue | Tensor | Buffer) -> None:
        stores.check_destination(value, "value")
        self._storage = storage_of(value)

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return Shape(self._sizes)

    @property
    def type(self) -> BufferType:
        """The dtype, shape and device."""
        return BufferType(self.dtype, self._sizes, self._device)

    def __getitem__(self, index: object) -> TensorValue:
        return as_value(mode.giving_tensors(indexing.read, self, index))

    def __setitem__(self, index: object, value: TensorLike) -> None:
        indexing.write(self, index, value)


def as_value(result: object) -> Any:
    if type(result) is list or type(result) is tuple:
        return type(result)(map(as_value, result))
    return view(TensorValue, storage_of(result)) if isinstance(result, Tensor) else result


def on_values(function: Callable[..., object]) -> Callable[..., Any]:
    """Turns a function of `F` into one that gives `TensorValue`s."""

    @functools.wraps(function)
    def wrapped(*args: object, **kwargs: object) -> object:
        return as_value(mode.giving_tensors(function, *args, **kwargs))

    return wrapped


@runtime_checkable
class HasTensorValue(Protocol):
    """An object that ops take in place of a tensor."""

    def __tensorvalue__(self) -> TensorValue: ...


TensorValueLike: TypeAlias = (
    TensorValue | Shape | Dim | HasTensorValue | int | float | np.number | DLPackArray
)
BufferValueLike: TypeAlias = BufferValue | DLPackArray
