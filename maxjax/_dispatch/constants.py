"""The weights and other arrays that a graph takes from outside."""

import itertools
import mmap
import weakref

import jax
import numpy as np

from maxjax._dispatch import eager, host
from maxjax._dispatch.lazy import LazyRecorder, LazySymbol, defer, realize
from maxjax._dispatch.lazy.symbols import LazyCall
from maxjax._dispatch.storage import Storage, location
from maxjax._kit.body import Data
from maxjax._kit.layouts import PACK, UNPACK
from maxjax._kit.op import Statics
from maxjax._kit.packed import unpack
from maxjax._types.device import DeviceRef, jax_device

# Lazy calls run in the order of their numbers, and earlier ones may be waiting for a weight.
_BEFORE_ALL = itertools.count(-1, -1)


class Constant:
    """A value as it was when a graph took it. A lazy one is computed when the graph is loaded.

    Attributes:
        tensors: The storages that it came from, which may still hold it.
    """

    def __init__(self, value: Data | LazySymbol) -> None:
        self.value = value
        self.tensors = weakref.WeakSet[Storage]()

    @property
    def is_lazy(self) -> bool:
        return (
            isinstance(self.value, LazySymbol) and not self.value.real and self.value.array is None
        )

    def on(self, device: DeviceRef) -> jax.Array:
        """Returns the array on a device. Host data is copied, and a lazy tensor stays lazy."""
        value = self.value
        if isinstance(value, np.ndarray):
            placed = host.upload(value, device)
            _release(value)
            return placed
        with jax.enable_x64(True):
            return jax.device_put(self._array(), jax_device(device))

    def _array(self) -> jax.Array:
        value = self.value
        return unpack(realize(value, reveal=False) if isinstance(value, LazySymbol) else value)

    def packed(self, statics: Statics, device: DeviceRef, *, is_only_use: bool) -> jax.Array:
        """Returns the result of `PACK` on a device.

        If nothing else in the model reads the value, the packed array becomes its only copy: the
        tensors that held it unpack it again if they are ever read. If they were not committed to
        their device they stay so, and can still meet sharded arrays.
        """
        is_there = location(self.value) == device
        call = self.value.call if isinstance(self.value, LazySymbol) else None
        if call and is_there and (call.op, call.statics) == (UNPACK, statics):
            packed = call.inputs[0]  # another model has packed it
        else:
            array = self._array() if is_there else self.on(device)
            with jax.default_device(jax_device(device)):
                packed = jax.block_until_ready(eager.run(PACK, statics, [array], None, True)[0])
        assert isinstance(packed, jax.Array)
        if is_only_use and is_there:
            call = LazyCall(UNPACK, statics, [packed], serial=next(_BEFORE_ALL), is_off_mesh=True)
            self._replace(call, device)
        return jax.device_put(packed, jax_device(device))  # which shares its memory

    def _replace(self, call: LazyCall, device: DeviceRef) -> None:
        old = self.value
        if not isinstance(old, LazySymbol):
            self.value = LazySymbol(old.shape, old.dtype, device, LazyRecorder(), real=True)
        assert isinstance(self.value, LazySymbol)
        defer(self.value, call)
        for storage in self.tensors:
            with storage.lock:
                storage.value = self.value if storage.value is old else storage.value


def _release(array: object) -> None:
    """Gives back the pages of the read-only file that an array maps. They are read again on use."""
    while isinstance(array, np.ndarray):
        array = array.base
    if isinstance(array, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        with memoryview(array) as view:
            if view.readonly:
                array.madvise(mmap.MADV_DONTNEED)
