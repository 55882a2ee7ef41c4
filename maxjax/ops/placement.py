"""Putting values on a device."""

from typing import Any

import jax
import numpy as np

from maxjax._dispatch import host, mode
from maxjax._dispatch.define import call_op, composite
from maxjax._dispatch.handles import Handle, described, new_tensor, storage_of
from maxjax._dispatch.lazy import LazyRecorder, LazySymbol
from maxjax._dispatch.storage import Hold, Storage, is_sharded, location
from maxjax._kit.moving import copy, transfer
from maxjax._kit.roles import DeviceLike, DTypeLike, Operand
from maxjax._types.defaults import chosen_device, resolve_device, resolve_dtype
from maxjax._types.device import DeviceRef, jax_device
from maxjax._types.dim import Dim
from maxjax._types.shape import Shape
from maxjax.dtype import DType
from maxjax.errors import DTypeError
from maxjax.ops.rounding import cast


@composite
def constant(
    value: Operand, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> jax.Array:
    """Returns a tensor that holds a copy of a number, nested lists or an array.

    Args:
        dtype: By default an array's own, and otherwise the default dtype.

    Raises:
        ValueError: If the lists are ragged, or an integer does not fit `dtype`.

    Example:
        >>> F.constant([1, 2], DType.int8).tolist()
        [1, 2]
    """
    device = None if device is None else DeviceRef.from_device(device)
    dtype = None if dtype is None else DType(dtype)
    if dtype and dtype.size_in_bits < 8:
        raise DTypeError(f"a constant needs a dtype of 8 bits or more, got {dtype.name}.")
    if isinstance(value, Dim | Shape) and any(value.parameters):
        value = call_op(copy, value, device)
    if isinstance(value, Handle | jax.Array):
        value = value if dtype is None else cast(value, dtype)
        return _same(value) if device is None else transfer_to(value, device)
    if not host.is_host_array(value):
        is_complex = dtype is None and host.from_python(value, None, "value").dtype.kind == "c"
        dtype = DType.complex64 if is_complex else resolve_dtype(dtype, device)
        return _place(host.from_python(value, dtype.dtype, "value"), device)
    array = host.as_numpy(value)
    if dtype is not None and dtype.dtype != array.dtype:
        array = host.from_python(array, dtype.dtype, "value")
    return _place(array, device)


def _place(array: np.ndarray, device: DeviceRef | None) -> Any:
    device = device or chosen_device.get()
    current, trace, recorder = mode.active(), mode.current_trace(), mode.current_recorder()
    if isinstance(recorder, LazyRecorder):
        return new_tensor(Storage(recorder.constant(host.upload(array, device)), Hold.OWNED))
    if recorder is not None:
        return call_op(copy, array, resolve_device(device))
    if trace is None and (current is None or current.x64):
        return new_tensor(Storage(host.upload(array, device), Hold.OWNED))
    narrow = host.narrowed(array, "value")
    if trace is None and device:
        narrow = jax.device_put(narrow, jax_device(device))
    return narrow if current is None else new_tensor(Storage(narrow, trace=trace))


def _same(x: Handle | jax.Array) -> Any:
    """Returns another tensor with the value of `x`. A store to either leaves the other alone."""
    trace, recorder = mode.current_trace(), mode.current_recorder()
    if not isinstance(x, Handle):
        return x if mode.active() is None else new_tensor(Storage(x, trace=trace))
    if recorder is not None:
        return new_tensor(Storage(recorder.read(storage_of(x)), trace=trace))
    return new_tensor(Storage(storage_of(x).snapshot(), trace=trace))


def is_on(x: object, device: DeviceRef) -> bool:
    """Whether all of a tensor or a JAX array is on a device."""
    value = described(x)
    return location(value) == device and not is_sharded(value)


@composite
def transfer_to(x: Operand, device: DeviceLike) -> jax.Array:
    """Returns `x` on a device. Under `jax.jit`, which places a whole program, nothing moves.

    Example:
        >>> F.transfer_to(Tensor([1]), DeviceRef.CPU()).device
        Device(type=cpu,id=0)
    """
    target = DeviceRef.from_device(device)
    if not isinstance(x, Handle | jax.Array):
        is_value = hasattr(x, "__tensorvalue__")
        return transfer_to(x.__tensorvalue__(), target) if is_value else constant(x, None, target)
    if is_on(x, target):
        is_bare = isinstance(x, jax.Array) and mode.active() is None
        return jax.device_put(x, jax_device(target)) if is_bare else _same(x)
    value = described(x)
    if isinstance(value, LazySymbol) and not value.real and mode.current_recorder() is None:
        with jax.core.eval_context(), LazyRecorder().recording():
            return call_op(transfer, x, target)
    return call_op(transfer, x, target)
