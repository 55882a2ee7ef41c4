"""The mutable cell behind a tensor, and who else may hold its array."""

from __future__ import annotations

import enum
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from maxjax._dispatch.calls import Symbol
from maxjax._kit.packed import Packed, Stored, needs_packing, pack, unpack
from maxjax._types.device import DeviceRef, device_of
from maxjax.dtype import DType
from maxjax.errors import LostValueError, MaxjaxError


class Hold(enum.Enum):
    """Who else has a storage's array."""

    OWNED = enum.auto()  # nobody, so a store may donate it
    SHARED = enum.auto()  # others may read it, so the next store copies, and owns the copy
    BORROWED = enum.auto()  # the user, who may write to its memory once a call has returned


class Storage:
    """Holds an array, `Packed` bits or a `Symbol`. A store replaces it.

    Attributes:
        trace: The user's JAX transform that this was made under. Only there may it be stored to.
        shares: How many times the array has been handed out, as it is to each JAX transform.
        stores: How many times a store has given it another value.
        lock: Held by a store, and by a read whose array must not be donated under it.
    """

    __slots__ = ("__weakref__", "_hold", "lock", "shares", "stores", "trace", "value")

    def __init__(self, value: Any, hold: Hold = Hold.SHARED, trace: object = None) -> None:
        self.value = value
        self.trace = trace
        self.shares = self.stores = 0
        self.lock = _new_lock()
        self._hold = hold

    @property
    def is_owned(self) -> bool:
        return self._hold is Hold.OWNED

    @property
    def is_borrowed(self) -> bool:
        return self._hold is Hold.BORROWED

    @property
    def is_donated(self) -> bool:
        """Whether the array has been given to a call, and nothing has taken its place."""
        return self._array().is_deleted()

    @property
    def is_lost(self) -> bool:
        """Whether the array is gone, or the call that was to compute it has failed."""
        if isinstance(self.value, Symbol | jax.core.Tracer | np.ndarray):
            return False
        try:
            if (array := self._array()).is_ready():
                array.block_until_ready()
        except RuntimeError:
            return True
        return False

    def _array(self) -> Any:
        return self.value.bits if type(self.value) is Packed else self.value

    def read(self) -> Stored:
        """Returns the array or its packed bits, for a use that keeps no hold on it."""
        if isinstance(self.value, Symbol):
            self.value = self.value.recorder.value_of(self.value)
        return self.value

    def snapshot(self) -> Any:  # whatever `value` may be
        """Returns the value as it is held, to be kept: no later write reaches it."""
        with self.lock:
            if self._hold is Hold.BORROWED:
                return copy_of(self.value)
            self._hold = Hold.SHARED
            return self.value

    def share(self) -> jax.Array:
        """Returns the array itself, to be kept."""
        with self.lock:
            value = self.read()
            self.shares += 1
            if isinstance(value, Packed):
                return unpack(value)
            if self._hold is Hold.OWNED:
                self._hold = Hold.SHARED
            return value

    def share_from(self, other: Storage) -> None:
        """Takes the value of another storage, which keeps it too."""
        self.value, self._hold = other.snapshot(), Hold.SHARED
        self.stores += 1

    def claim(self, beside: Sequence[object]) -> Stored:
        """Returns the value in a form that may be donated to a call with these operands."""
        value = self.read()
        # XLA cannot also read an array that it is given to overwrite.
        is_free = self._hold is Hold.OWNED and [x is value for x in beside].count(True) < 2
        if self._hold is Hold.BORROWED or not (is_free or needs_packing(value)):
            value = copy_of(value)
        self.replace(pack(value))
        return self.value

    def replace(self, value: Stored | Symbol) -> None:
        """Takes a value that nothing else holds."""
        self.value, self._hold = value, Hold.OWNED
        self.stores += 1


_new_lock = type(threading.RLock())  # the class itself is quicker to call than its factory


def copy_of(value: Stored) -> Stored:
    """Returns a copy that is complete, so that its source may be written to."""
    with jax.enable_x64(True):
        return jax.block_until_ready(jax.device_put(value, may_alias=False))


def explain_loss(error: Exception) -> None:
    """Raises a `LostValueError` if one of JAX's errors is about an array that was donated."""
    if not isinstance(error, MaxjaxError) and "been deleted" in str(error):
        raise LostValueError(
            "an array is gone: another thread was storing into its tensor, a store into it "
            "failed, or it was donated.\nShare a tensor between threads only under a lock. "
            "x[...] = values gives it a value again."
        ) from error


DTYPES: dict[np.dtype, DType] = {dtype.dtype: dtype for dtype in DType}


def location(value: object) -> DeviceRef | None:
    """Returns the device of an array, a symbol or a type, if it has one."""
    device = device_of(value.bits if type(value) is Packed else value)
    if device or isinstance(value, jax.Array):
        return device
    named = getattr(value, "device", None)
    return named if isinstance(named, DeviceRef) else None


def is_sharded(value: object) -> bool:
    sharding = None if isinstance(value, jax.core.Tracer) else getattr(value, "sharding", None)
    return sharding is not None and sharding.num_devices > 1
