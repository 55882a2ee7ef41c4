"""Devices, and `Buffer`: mutable storage without arithmetic."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence

import numpy as np

from maxjax._dispatch import host, mode
from maxjax._dispatch.define import call_op
from maxjax._dispatch.handles import Handle, storage_of, view
from maxjax._dispatch.storage import Hold, Storage, copy_of
from maxjax._kit.moving import transfer
from maxjax._kit.shapes import show
from maxjax._tensor.interchange import Readable, import_array
from maxjax._types.arrays import ArrayLike, DLPackArray, TensorLike
from maxjax._types.defaults import setting
from maxjax._types.device import (
    CPU,
    Accelerator,
    Device,
    DeviceLike,
    DeviceRef,
    accelerator_api,
    accelerator_architecture_name,
    accelerator_count,
)
from maxjax._types.device_spec import (
    DeviceSpec,
    devices_exist,
    enable_all_peer_access,
    is_virtual_device_mode,
    load_devices,
    scan_available_devices,
)
from maxjax.dtype import DType, DTypeLike
from maxjax.errors import ArgumentError, DTypeError, ShapeError, UsageError
from maxjax.ops import creation, indexing, shaping

__all__ = [
    "CPU",
    "Accelerator",
    "Buffer",
    "DLPackArray",
    "Device",
    "DevicePinnedBuffer",
    "DeviceSpec",
    "accelerator_api",
    "accelerator_architecture_name",
    "accelerator_count",
    "devices_exist",
    "enable_all_peer_access",
    "is_virtual_device_mode",
    "load_devices",
    "scan_available_devices",
]


class Buffer(Readable):
    """Mutable storage on a device, which models take and return. A new one holds zeros.

    Reading, whether by indexing, `view` or `to_numpy`, gives the values as of then: a later
    write to the buffer does not show in them, nor the reverse.

    Example:
        >>> from maxjax.driver import Buffer
        >>> buffer = Buffer.zeros([3], DType.int32)
        >>> buffer[1] = 7
        >>> buffer.to_numpy().tolist()
        [0, 7, 0]
    """

    __slots__ = ()

    def __init__(
        self,
        dtype: DTypeLike,
        shape: Sequence[int],
        device: DeviceLike | None = None,
        pinned: bool = False,
    ) -> None:
        zeros = _now(creation.zeros, shape, dtype=DType(dtype), device=device or CPU())
        self._storage = storage_of(zeros)

    @staticmethod
    def zeros(shape: Sequence[int], dtype: DTypeLike, device: DeviceLike | None = None) -> Buffer:
        """Returns a buffer of zeros, by default on the CPU."""
        return Buffer(dtype, shape, device)

    @staticmethod
    def scalar(value: TensorLike, dtype: DTypeLike, device: DeviceLike | None = None) -> Buffer:
        """Returns a rank-0 buffer."""
        return _uploaded(host.from_python(value, DType(dtype).dtype, "value"), device)

    @staticmethod
    def from_numpy(arr: np.ndarray) -> Buffer:
        """Returns a copy of an array, on the CPU."""
        if not host.is_host_array(arr):
            raise UsageError(
                f"from_numpy needs an array, got {type(arr).__name__}.\nUse np.array(values)."
            )
        return _uploaded(host.as_numpy(arr), None)

    @staticmethod
    def from_dlpack(array: ArrayLike, *, copy: bool | None = None) -> Buffer:
        """Returns a buffer that may share an array's memory, until it is first written to."""
        buffer = view(Buffer, import_array(array))
        return buffer.copy() if copy else buffer

    @staticmethod
    def mmap(
        filename: str | os.PathLike[str],
        dtype: DTypeLike,
        shape: Sequence[int] | int,
        mode: str = "copyonwrite",
        offset: int = 0,
    ) -> Buffer:
        """Returns a copy of a file's bytes from `offset` on. Writes never reach the file."""
        if mode not in ("copyonwrite", "c", "readonly", "r"):
            raise ArgumentError(f"a buffer cannot write to its file, so mode cannot be {mode!r}.")
        sizes = tuple(np.atleast_1d(shape).tolist())
        return _uploaded(
            np.asarray(np.memmap(filename, DType(dtype).dtype, "r", offset, sizes)), None
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._storage.value.shape

    @property
    def num_elements(self) -> int:
        return math.prod(self.shape)

    @property
    def element_size(self) -> int:
        """The bytes in one element."""
        return self.dtype.size_in_bytes

    @property
    def is_contiguous(self) -> bool:
        """Always true."""
        return True

    @property
    def is_host(self) -> bool:
        """Whether the buffer is on a CPU."""
        return self._device.is_cpu()

    def contiguous(self) -> Buffer:
        """Returns this buffer."""
        return self

    def to(self, device: DeviceLike) -> Buffer:
        """Returns this buffer if it is on `device`, and otherwise a copy there."""
        return self if DeviceRef.from_device(device) == self._device else self.copy(device)

    def copy(self, device: DeviceLike | None = None) -> Buffer:
        """Returns a copy, by default on the same device."""
        if device is None:
            return view(Buffer, Storage(copy_of(self._storage.read()), Hold.OWNED))
        return _now(call_op, transfer, self, DeviceRef.from_device(device))

    def view(self, dtype: DTypeLike, shape: Sequence[int] | None = None) -> Buffer:
        """Returns the same bytes as another dtype. By default the last axis changes size."""
        try:
            values = np.atleast_1d(self._peek())
            values = (values if shape is None else values.ravel()).view(DType(dtype).dtype)
            is_scalar = shape is None and self.rank == 0 and values.size == 1
            values = values.reshape(() if is_scalar else values.shape if shape is None else shape)
        except ValueError as error:
            target = f"{DType(dtype).name}{'' if shape is None else show(shape)}"
            raise ArgumentError(f"the bytes of {self!r} do not make a {target}.") from error
        return _uploaded(values, self._device)

    def inplace_copy_from(self, src: ArrayLike) -> None:
        """Overwrites this buffer with as many elements of the same dtype, from any device."""
        source = Buffer.from_dlpack(src)
        if source.dtype != self.dtype:
            raise DTypeError(f"src is {source.dtype.name} but the buffer is {self.dtype.name}.")
        if source.num_elements != self.num_elements:
            raise ShapeError(
                f"src has {source.num_elements} elements but the buffer has {self.num_elements}."
            )
        source = view(Buffer, Storage(storage_of(source).snapshot()))
        self[...] = _now(shaping.reshape, source.to(self._device), self.shape)

    def __getitem__(self, index: object) -> Buffer:
        return _now(indexing.read, self, index)

    def __setitem__(self, index: object, value: TensorLike) -> None:
        with setting(mode.current, mode.tensors()):
            indexing.write(self, index, value)

    def __reduce__(self) -> tuple[object, ...]:
        return Buffer.from_numpy, (self.to_numpy(),)

    def __repr__(self) -> str:
        return f"maxjax.driver.Buffer({self.dtype}, {self.shape}, {self.device})"


class DevicePinnedBuffer(Buffer):
    """A `Buffer`. JAX decides for itself which host memory to pin."""

    __slots__ = ()


def _now(op: Callable[..., Handle], *args: object, **kwargs: object) -> Buffer:
    """Runs an op at once, even inside a graph: a buffer always has its values."""
    with setting(mode.current, mode.tensors()):
        return view(Buffer, storage_of(op(*args, **kwargs)))


def _uploaded(array: np.ndarray, device: DeviceLike | None) -> Buffer:
    placed = host.upload(array, DeviceRef.from_device(device or CPU()))
    return view(Buffer, Storage(placed, Hold.OWNED))
