"""The dtype and device that a new tensor gets when none is named."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import jax

from maxjax._types.device import Device, DeviceLike, DeviceRef, accelerator_count
from maxjax.dtype import DType, DTypeLike

_T = TypeVar("_T")

chosen_dtype: ContextVar[DType | None] = ContextVar("default_dtype", default=None)
chosen_device: ContextVar[DeviceRef | None] = ContextVar("default_device", default=None)

# `python -m maxjax` sets MAX's bfloat16 here, for its whole process.
accelerator_dtype = DType.float32


@contextmanager
def setting(variable: ContextVar[_T], value: _T) -> Iterator[_T]:
    """Sets a context variable for the length of a block."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def resolve_device(device: DeviceLike | None = None) -> DeviceRef:
    named = device or chosen_device.get()
    return jax_default_device() if named is None else DeviceRef.from_device(named)


def jax_default_device() -> DeviceRef:
    """Returns where JAX puts a result that nothing else places."""
    chosen = jax.default_device.value
    if chosen is None:
        return DeviceRef.GPU() if accelerator_count() else DeviceRef.CPU()
    return DeviceRef(chosen) if chosen in ("cpu", "gpu") else DeviceRef.from_device(chosen)


def resolve_dtype(dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> DType:
    if dtype is not None:
        return DType(dtype)
    return chosen_dtype.get() or (
        accelerator_dtype if resolve_device(device).is_gpu() else DType.float32
    )


def defaults(
    dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> tuple[DType, Device]:
    """Returns a dtype and a device, with the current defaults in place of None.

    Those are float32, and the accelerator if there is one.
    """
    return resolve_dtype(dtype, device), resolve_device(device).to_device()


@contextmanager
def default_dtype(dtype: DTypeLike) -> Iterator[DType]:
    """Sets the dtype of new tensors within a block, for this thread or task.

    Example:
        >>> from maxjax.tensor import default_dtype
        >>> with default_dtype(DType.int8):
        ...     Tensor([1, 2]).dtype
        int8
    """
    with setting(chosen_dtype, DType(dtype)):
        yield DType(dtype)


@contextmanager
def default_device(device: DeviceLike) -> Iterator[DeviceLike]:
    """Sets the device of new tensors within a block, for this thread or task."""
    with setting(chosen_device, DeviceRef.from_device(device)):
        yield device


@contextmanager
def defaults_like(like: Any) -> Iterator[None]:
    """Sets both defaults to those of a tensor or a `TensorType`."""
    with default_dtype(like.dtype), default_device(like.device):
        yield
