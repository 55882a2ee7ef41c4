"""Moves and casts a module's tensors, for `Module.to`."""

import contextlib
from typing import TypeAlias, cast

import jax

from maxjax._dispatch import mode
from maxjax._dispatch.handles import described
from maxjax._kit.weights import cast_weight
from maxjax._tensor.contexts import lazy
from maxjax._types.device import DeviceLike, DeviceRef
from maxjax.dtype import DType, DTypeLike
from maxjax.errors import DTypeError, MaxjaxError, UsageError
from maxjax.nn._loading import placed
from maxjax.ops.placement import is_on
from maxjax.tensor import Tensor

_Given: TypeAlias = DeviceLike | DTypeLike | None


def _is_dtype(value: _Given) -> bool:
    with contextlib.suppress(MaxjaxError):
        return DType(cast(DTypeLike, value)) is not None
    return False


def device_and_dtype(first: _Given, second: _Given) -> tuple[DeviceRef | None, DType | None]:
    """Checks the arguments of `Module.to`, which may come in either order."""
    if _is_dtype(first) and _is_dtype(second):
        raise UsageError(f"there can be only one dtype, got {first} and {second}.")
    device, given = (second, first) if _is_dtype(first) else (first, second)
    dtype = None if given is None else DType(cast(DTypeLike, given))
    if dtype is not None and not (dtype.is_float() and dtype.size_in_bits >= 8):
        raise DTypeError(
            f"dtype must be a float dtype of 8 bits or more, got {dtype.name}.\n"
            "For smaller weights, use nn.quantize."
        )
    ref = None if device is None else DeviceRef.from_device(cast(DeviceLike, device))
    if ref is not None:
        ref.to_device()  # refuses a device that this machine lacks
    return ref, dtype


def converted(name: str, x: Tensor, device: DeviceRef | None, dtype: DType | None) -> Tensor:
    if dtype is not None and x.dtype.is_float() and x.dtype is not dtype:
        x = _cast(name, x, dtype)
    return x if device is None or (x.real and is_on(x, device)) else placed(x, device)


def _cast(name: str, x: Tensor, dtype: DType) -> Tensor:
    if not x.real and mode.current_trace() is None:
        with lazy():
            return x.cast(dtype)
    if dtype.finfo().max < x.dtype.finfo().max and not isinstance(described(x), jax.core.Tracer):
        cast_weight(name, x.to_numpy(), dtype.dtype)  # refuses a weight that would overflow
    return x.cast(dtype)
