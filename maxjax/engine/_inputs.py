"""Checks a model's arguments against its input types, and finds the sizes of their named dims."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from maxjax._dispatch import host, mode
from maxjax._dispatch.handles import Handle, storage_of, unwrapped
from maxjax._dispatch.storage import Storage, is_sharded, location
from maxjax._kit.body import Data
from maxjax._kit.dtypes import allowed_dtype
from maxjax._kit.shapes import show
from maxjax._types.device import DeviceRef, jax_device
from maxjax._types.dim import SymbolicDim, evaluate, names_in
from maxjax._types.tensor_type import Type
from maxjax.errors import DeviceError, DTypeError, ShapeError, UsageError


def input_value(argument: Any, type: Type, position: int, anywhere: bool = False) -> Data:
    """Returns an argument as an array, or packed bits, of the input's dtype."""
    dtype, argument = type.dtype.dtype, unwrapped(argument)
    value: Data
    if isinstance(argument, Handle):
        value = storage_of(argument).read()
        if isinstance(value, jax.core.Tracer) and value.dtype in (dtype, allowed_dtype(dtype)):
            return value
    elif isinstance(argument, jax.Array):
        value = argument
        if value.dtype in (dtype, allowed_dtype(dtype)) and mode.current_trace() is not None:
            return value
        if dtype != value.dtype == allowed_dtype(dtype):  # JAX could not make it wider
            value = _widened(value, dtype, type.device)
    elif isinstance(argument, int | float | complex | np.generic):
        if type.dtype.is_integral() and isinstance(argument, float | np.floating) and argument % 1:
            raise DTypeError(f"input {position} must be {dtype}, got {argument}.")
        return host.from_python(argument, dtype, f"input {position}")
    elif host.is_host_array(argument):
        value = np.array(host.as_numpy(argument))  # the caller may refill it while the model runs
    else:
        advice = f"For a list, use np.array(values, {dtype.name!r})."
        if isinstance(argument, list) and any(isinstance(item, Handle) for item in argument):
            advice = "A model returns a list, even of one result: pass its item."
        raise UsageError(
            f"input {position} must be a Buffer, a tensor, an array or a number, "
            f"got {argument.__class__.__name__}.\n{advice}"
        )
    if value.dtype != dtype:
        raise DTypeError(
            f"input {position} must be {dtype}, got {value.dtype}.\n"
            "Convert it first: a model does not cast its inputs."
        )
    is_pinned = isinstance(argument, Handle) or getattr(value, "committed", False)
    if is_pinned and not (anywhere or isinstance(value, np.ndarray)):
        _check_device(value, type, position)
    return value


def _widened(x: jax.Array, dtype: np.dtype, device: DeviceRef) -> Data:
    if device.is_cpu() and _is_on(x.sharding, device):  # XLA would compile a cast for each size
        return np.asarray(x).astype(dtype)
    with jax.enable_x64(True):
        return x.astype(dtype)


@functools.lru_cache(maxsize=256)
def _is_on(sharding: Any, device: DeviceRef) -> bool:
    return bool(sharding.device_set == {jax_device(device)})


def _check_device(value: Any, type: Type, position: int) -> None:
    if not _is_on(value.sharding, type.device):
        place = "several devices" if is_sharded(value) else location(value)
        raise DeviceError(
            f"input {position} must be on {type.device}, but is on {place}.\n"
            "Move it with .to(device)."
        )


def check_count(arguments: Sequence[object], types: Sequence[Type]) -> None:
    if len(arguments) != len(types):
        is_list = len(arguments) == 1 and isinstance(arguments[0], list | tuple)
        raise UsageError(
            f"the model takes {len(types)} inputs, got {len(arguments)}."
            + ("\nPass each by itself: model(*inputs)." if is_list else "")
        )


def destinations(arguments: Sequence[object], written: Sequence[int]) -> dict[int, Storage]:
    seen: dict[Storage, int] = {}
    for position in written:
        argument = arguments[position]
        if not isinstance(argument, Handle):
            raise UsageError(
                f"the model writes to input {position}, so it must be a Buffer or a Tensor, "
                f"got {type(argument).__name__}.\nWrap it, and read the result from the wrapper."
            )
        first = seen.setdefault(storage_of(argument), position)
        if first != position:
            raise UsageError(f"inputs {first} and {position} are one buffer, and both are written.")
    return {position: storage for storage, position in seen.items()}


def check_solvable(types: Sequence[Type]) -> None:
    dims = [dim for type in types for dim in type.shape]
    for name in names_in(dims):
        if name not in dims:
            raise ShapeError(
                f"the dim {name} appears in the input types only within expressions.\n"
                "Give some input an axis of just that size."
            )


def bind_sizes(types: Sequence[Type], shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for type, shape in zip(types, shapes, strict=True):
        for dim, size in zip(type.shape, shape, strict=False):
            if isinstance(dim, SymbolicDim) and len(shape) == type.rank:
                sizes.setdefault(dim.name, size)
    # Ranks first: a name has no size yet if its input has the wrong rank.
    for check_sizes in (False, True):
        for position, (type, shape) in enumerate(zip(types, shapes, strict=True)):
            expected = [evaluate(dim, sizes) for dim in type.shape] if check_sizes else None
            if len(shape) != type.rank or (check_sizes and expected != list(shape)):
                known = [f"{d} = {sizes[d.name]}" for d in type.parameters if check_sizes]
                where = f" with {', '.join(known)}" if known else ""
                raise ShapeError(
                    f"input {position} must have shape {type.shape}{where}, got {show(shape)}."
                )
    return sizes
