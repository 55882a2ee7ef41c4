"""Data from outside JAX: NumPy and torch arrays, Python numbers and lists."""

import numbers
from typing import Any

import jax
import numpy as np

from maxjax._kit.dtypes import allowed_dtype
from maxjax._types.device import DeviceRef, jax_device
from maxjax._types.dim import StaticDim
from maxjax.dtype import DType
from maxjax.errors import ArgumentError, DTypeError, ShapeError, UsageError


def is_host_array(value: object) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "__array__")


def is_torch(array: object) -> bool:
    return any(base.__module__ == "torch" for base in type(array).__mro__)


def plain_torch(tensor: Any) -> Any:
    """Drops the gradient, and applies the pending conjugate or negation, which no export takes."""
    return tensor.detach().resolve_conj().resolve_neg()


def as_numpy(array: Any) -> np.ndarray:
    """Returns a NumPy array of the same dtype, which may be a view."""
    if is_torch(array):
        import torch

        dtype = DType(array.dtype)
        array = plain_torch(array).cpu()
        if dtype.is_float8() or dtype is DType.bfloat16:  # torch cannot hand these to NumPy
            array = array.view(getattr(torch, f"uint{dtype.size_in_bits}"))
        return array.numpy().view(dtype.dtype)
    if not hasattr(array, "__array__"):
        array = _from_dlpack(array)
    array = np.asarray(array)
    return array.astype(DType(array.dtype).dtype, copy=False)


def _from_dlpack(array: Any) -> np.ndarray | jax.Array:
    try:
        return np.from_dlpack(array)
    except (BufferError, RuntimeError):  # NumPy has no bfloat16, and reads no GPU's memory
        with jax.core.eval_context(), jax.enable_x64(True):
            return jax.dlpack.from_dlpack(array)


def check_fits(values: object, dtype: np.dtype, argument: str, advice: str = "") -> None:
    """Refuses integers that an integer dtype would wrap around."""
    array, limits = np.asarray(values), np.iinfo(dtype)
    for extreme in (array.min(), array.max()) if array.size else ():
        if not limits.min <= int(extreme) <= limits.max:
            raise ArgumentError(f"{argument} holds {extreme}, which does not fit {dtype}.{advice}")


def cast_quietly(values: object, dtype: np.dtype) -> np.ndarray:
    """Returns a copy in `dtype`. A float that is too large becomes infinite, as on a device."""
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(dtype)


def from_python(value: object, dtype: np.dtype | None, argument: str) -> np.ndarray:
    """Converts a number or nested sequences of them. Without a dtype, NumPy picks one."""
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        raise UsageError(f"{argument} is a list that holds traced values.\nUse F.stack.") from None
    except ValueError:
        raise ShapeError(f"{argument} is ragged: its rows differ in length.") from None
    if array.dtype.kind in "OSU":
        for item in array.ravel().tolist():
            if not isinstance(item, numbers.Number | StaticDim):
                raise UsageError(f"{argument} must hold numbers, got {item!r}.")
    if dtype is None:
        is_whole = array.dtype == object or array.size == 0
        dtype = np.dtype(np.int64) if is_whole else array.dtype
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise DTypeError(f"{argument} is complex, so its dtype cannot be {dtype}.")
    if dtype.kind in "iu":
        if array.dtype.kind == "f":  # NumPy reads [1, 2**63 + 1] as floats, losing digits
            if not np.isfinite(array).all():
                raise ArgumentError(f"{argument} is not finite, so it does not fit {dtype}.")
            array = np.asarray(value, object)
        check_fits(array, dtype, argument)
    elif array.dtype == object:
        array = array.astype(np.float64)
    return cast_quietly(array, dtype)


def upload(array: np.ndarray, device: DeviceRef | None) -> jax.Array:
    """Copies an array to a device, or uncommitted to JAX's default one."""
    with jax.enable_x64(True):
        placed = jax.device_put(array, device and jax_device(device))
        if array.size and placed.unsafe_buffer_pointer() == array.ctypes.data:
            placed = jax.device_put(placed, may_alias=False)  # JAX borrows aligned memory
    return placed.block_until_ready()


X64_ADVICE = "\nThis call follows JAX's setting, and 64-bit types are off: see jax.enable_x64."


def narrowed(array: jax.Array | np.ndarray, argument: str) -> jax.Array:
    """Returns a JAX array in the dtype that the user's 64-bit setting allows."""
    dtype = allowed_dtype(array.dtype)
    if dtype != array.dtype and dtype.kind in "iu" and not isinstance(array, jax.core.Tracer):
        check_fits(array, dtype, argument, X64_ADVICE)
    if isinstance(array, jax.Array) and dtype == array.dtype:
        return array
    is_users = isinstance(array, np.ndarray)  # JAX may go on reading it after it returns
    return jax.numpy.array(array.copy() if is_users else array, dtype)


def borrow(array: np.ndarray) -> jax.Array:
    """Returns a JAX array on the CPU, in the same memory if that is contiguous and aligned."""
    is_default = jax.default_backend() == "cpu" and jax.default_device.value is None
    device = None if is_default else jax_device(DeviceRef.CPU())
    return jax.device_put(array, device).block_until_ready()
