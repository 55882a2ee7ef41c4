"""Matches a state dict to a module's parameters."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from maxjax._dispatch import host, mode
from maxjax._dispatch.calls import Symbol
from maxjax._dispatch.handles import Handle, described, device_of, storage_of
from maxjax._dispatch.operands import as_weight
from maxjax._dispatch.storage import is_sharded
from maxjax._kit.weights import check_present, check_weight, listed
from maxjax._types.arrays import ArrayLike
from maxjax._types.defaults import chosen_device, jax_default_device, setting
from maxjax._types.device import DeviceRef
from maxjax.dtype import DType
from maxjax.errors import ArgumentError, UsageError
from maxjax.ops.placement import is_on
from maxjax.tensor import Tensor


def as_parameter(name: str, value: object, like: Tensor | None = None) -> Tensor:
    """Returns an array as a tensor, on the device of `like` unless it is spread over several."""
    array: Any = as_weight(name, value)
    if like is None:
        return array if isinstance(array, Tensor) else Tensor(array)
    return Tensor(array) if is_sharded(described(array)) else placed(array, device_of(like))


def placed(value: ArrayLike, device: DeviceRef) -> Tensor:
    """Returns an array as a tensor on a device.

    On JAX's default device it is not committed there, so that it can meet sharded arrays.
    """
    held = storage_of(value).value if isinstance(value, Handle) else value
    is_moved = isinstance(held, np.ndarray) or not (
        isinstance(held, Symbol | jax.core.Tracer) or is_on(value, device)
    )
    if is_moved and device == jax_default_device() and mode.current_recorder() is None:
        with setting(chosen_device, None):
            return Tensor(host.as_numpy(value))
    return Tensor(value, device=device)


def read_state(
    parameters: Mapping[str, Tensor], state: Mapping[str, object], strict: bool
) -> dict[str, Tensor]:
    """Returns the new value of each parameter. Everything is checked before anything is copied."""
    if not hasattr(state, "keys"):
        raise UsageError(f"the weights must map names to arrays, got {type(state).__name__}.")
    given = {name: as_weight(name, state[name]) for name in parameters if name in state}
    # Checkpoints often hold a tied parameter under only one of its names.
    sources: dict[Tensor, str] = {parameters[name]: name for name in reversed(given)}
    unused = [str(name) for name in state if name not in parameters]
    check_present([name for name, tensor in parameters.items() if tensor not in sources], unused)
    for name, value in given.items():
        advice = f"Cast it, or build the module under default_dtype({DType(value.dtype)})."
        check_weight(name, described(value), described(parameters[name]), advice)
    if strict and unused:
        is_listed = any(part.isdigit() for name in unused for part in name.split("."))
        raise ArgumentError(
            f"the module has no parameter for these unused weights: {listed(unused)}.\n"
            "Pass strict=False to ignore them."
            + (" Layers count only in a ModuleList, not in a plain list." if is_listed else "")
        )
    loaded = {name: as_parameter(name, given[name], tensor) for tensor, name in sources.items()}
    for name, tensor in parameters.items():
        source = sources[tensor]
        is_tied = name not in given or _are_equal(given[name], given[source])
        loaded[name] = loaded[source] if is_tied else as_parameter(name, given[name], tensor)
    return loaded


def _are_equal(lhs: object, rhs: object) -> bool:
    if lhs is rhs:
        return True
    if any(isinstance(x, Tensor) and not x.real for x in (lhs, rhs)):
        return False  # comparing would compute them
    return np.array_equal(host.as_numpy(lhs), host.as_numpy(rhs))
