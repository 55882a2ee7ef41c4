"""The mutable cell behind a tensor, and who else may hold its array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from maxjax._dispatch.nodes import Symbol
from maxjax._types.defaults import resolve_device
from maxjax._types.device import DeviceRef, device_of
from maxjax.dtype import DType
from maxjax.ops._packed import Packed, pack, unpack


class Storage:
    """Holds an array, `Packed` bits or a `Symbol`. A store replaces it.

    Attributes:
        owned: Nothing else holds the value, so a store may donate it. Once that is false the
            next store copies, and owns the copy.
        trace: The user's JAX transform that this was made under. Only there may it be stored to.
    """

    __slots__ = ("__weakref__", "owned", "trace", "value")

    def __init__(self, value: Any, owned: bool = False, trace: Any = None) -> None:
        self.value = value
        self.owned = owned
        self.trace = trace

    def read(self) -> Any:
        """Returns the array or its packed bits, for a use that keeps no hold on it."""
        if isinstance(self.value, Symbol):
            self.value = self.value.recorder.value_of(self.value)
        return self.value

    def share(self) -> Any:
        """Returns the array, to be kept."""
        value = self.read()
        if isinstance(value, Packed):
            return unpack(value)
        self.owned = False
        return value

    def claim(self, beside: Sequence[Any]) -> Any:
        """Returns the value in a form that may be donated to a call with these operands."""
        value = self.read()
        if sum(operand is value for operand in beside) > 1:
            self.owned = False  # XLA cannot also read an array that it is given to overwrite
        packed = pack(value)
        if packed is value and not self.owned:
            packed = copy_of(value)
        self.value, self.owned = packed, True
        return packed


def copy_of(value: Any) -> Any:
    with jax.enable_x64(True):
        return jax.device_put(value, may_alias=False)


class Handle:
    """The base of `Tensor`, `Buffer` and the graph's values: a view of a `Storage`."""

    __slots__ = ("__weakref__", "_storage")
    _storage: Storage
    _is_mutable = True

    @classmethod
    def _over(cls, storage: Storage) -> Any:
        handle = object.__new__(cls)
        handle._storage = storage
        return handle

    @property
    def _described(self) -> Any:
        """Something with this value's shape and dtype."""
        return self._storage.value

    @property
    def _sizes(self) -> tuple[Any, ...]:
        return self._described.shape

    @property
    def _device(self) -> DeviceRef:
        return location(self._described) or resolve_device()

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return DTYPES[self._described.dtype]

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self._sizes)


DTYPES: dict[np.dtype, DType] = {dtype.dtype: dtype for dtype in DType}


def location(value: Any) -> DeviceRef | None:
    """Returns the device of an array, a symbol or a type, if it has one."""
    device = device_of(value.bits if type(value) is Packed else value)
    if device or isinstance(value, jax.Array):
        return device
    named = getattr(value, "device", None)
    return named if isinstance(named, DeviceRef) else None


def is_sharded(value: Any) -> bool:
    is_placed = not isinstance(value, jax.core.Tracer) and hasattr(value, "sharding")
    return is_placed and value.sharding.num_devices > 1
