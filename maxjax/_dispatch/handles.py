"""`Handle`, the base of every kind of tensor, and how the rest of the library looks inside one."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, TypeVar, cast

import jax
import numpy as np

from maxjax._dispatch.storage import DTYPES, Storage, location
from maxjax._types.arrays import Shaped
from maxjax._types.defaults import resolve_device
from maxjax._types.device import DeviceRef
from maxjax._types.dim import Length
from maxjax.dtype import DType

if TYPE_CHECKING:
    from maxjax._dispatch.overloads import Tensor as Tensor

_H = TypeVar("_H", bound="Handle")
_T = TypeVar("_T")


class Handle:
    """The base of `Tensor`, `Buffer` and the graph's values: a view of a `Storage`."""

    __slots__ = ("__weakref__", "_storage")
    _storage: Storage
    _is_mutable = True

    @property
    def _described(self) -> Shaped:
        return self._storage.value

    @property
    def _sizes(self) -> tuple[Length, ...]:
        return self._described.shape

    @property
    def _device(self) -> DeviceRef:
        return device_of(self)

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return DTYPES[self._described.dtype]

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self._sizes)

    @property
    def ndim(self) -> int:
        """The number of axes, by NumPy's name for it."""
        return len(self._sizes)


_result_type: type[Tensor]


def register_result_type(kind: type[Tensor]) -> None:
    """Says what ops return. `Tensor`'s own methods call ops, so it cannot be imported here."""
    global _result_type
    _result_type = kind


def new_tensor(storage: Storage) -> Tensor:
    return view(_result_type, storage)


def is_result_type(x: object) -> bool:
    return isinstance(x, _result_type)


def view(kind: type[_H], storage: Storage) -> _H:
    """Returns a handle that shares a storage, and so sees its stores."""
    handle = object.__new__(kind)
    handle._storage = storage
    return handle


def storage_of(x: Handle) -> Storage:
    return x._storage


def is_mutable(x: object) -> bool:
    return isinstance(x, Handle) and x._is_mutable


def is_graph_buffer(x: object) -> bool:
    """Whether something is a `BufferValue`: it takes stores, but its values cannot be read."""
    return is_mutable(x) and not hasattr(type(x), "to_numpy")


def described(x: object) -> Shaped:
    """Returns an array as it is, and for a handle what it holds, which may not be computed yet."""
    return x._described if isinstance(x, Handle) else cast(Shaped, x)


def device_of(x: object) -> DeviceRef:
    return location(described(x)) or resolve_device()


def shape_of(x: object) -> tuple[Length, ...]:
    """Returns the sizes of a composite's argument."""
    shape = getattr(described(x), "shape", None)
    return np.shape(cast(Any, x)) if shape is None else tuple(shape)


@functools.cache
def _may_wrap_an_array(kind: type) -> bool:
    return callable(getattr(kind, "__jax_array__", None)) and not issubclass(kind, Handle)


def unwrapped(value: _T) -> _T:
    """Replaces another library's wrappers of JAX arrays, such as Flax's parameters, by those."""
    kind: type = type(value)
    if kind is list or kind is tuple:
        return cast(_T, kind(map(unwrapped, value)))  # type: ignore[call-overload]
    if _may_wrap_an_array(kind) and not jax.export.is_symbolic_dim(wrapper := cast(Any, value)):
        return wrapper.__jax_array__()
    return value
