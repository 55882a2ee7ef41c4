"""Matches a state dict to a module's parameters."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from maxjax._dispatch import host, mode
from maxjax._dispatch.nodes import Symbol
from maxjax._dispatch.storage import Handle, is_sharded
from maxjax._kit.shapes import shape_of, show, unwrapped
from maxjax._types.defaults import chosen_device, jax_default_device, setting
from maxjax._types.device import DeviceRef
from maxjax.dtype import DType
from maxjax.errors import ArgumentError, DTypeError, MissingWeightError, ShapeError, UsageError
from maxjax.ops.placement import is_on
from maxjax.tensor import Tensor

_NAMES_SHOWN = 5


def as_parameter(name: str, value: Any, like: Tensor | None = None) -> Tensor:
    """Returns an array as a tensor, on the device of `like` unless it is spread over several."""
    value = _as_array(name, value)
    if like is None:
        return value if isinstance(value, Tensor) else Tensor(value)
    is_spread = is_sharded(value._described if isinstance(value, Handle) else value)
    return Tensor(value) if is_spread else placed(value, like._device)


def placed(value: Any, device: DeviceRef) -> Tensor:
    """Returns an array as a tensor on a device.

    On JAX's default device it is not committed there, so that it can meet sharded arrays.
    """
    held = value._storage.value if isinstance(value, Handle) else value
    is_moved = isinstance(held, np.ndarray) or not (
        isinstance(held, Symbol | jax.core.Tracer) or is_on(value, device)
    )
    if is_moved and device == jax_default_device() and mode.current_recorder() is None:
        with setting(chosen_device, None):
            return Tensor(host.as_numpy(value))
    return Tensor(value, device=device)


def _as_array(name: str, value: Any) -> Any:
    if isinstance(value := unwrapped(value), Handle | jax.Array):
        return value
    if not host.is_host_array(value):
        raise UsageError(f"the weight {name!r} must be an array, got {type(value).__name__}.")
    return host.as_numpy(value)


def read_state(
    parameters: Mapping[str, Tensor], state: Mapping[str, Any], strict: bool
) -> dict[str, Tensor]:
    """Returns the new value of each parameter. Everything is checked before anything is copied."""
    if not hasattr(state, "keys"):
        raise UsageError(f"the weights must map names to arrays, got {type(state).__name__}.")
    given = {name: _as_array(name, state[name]) for name in parameters if name in state}
    # Checkpoints often hold a tied parameter under only one of its names.
    sources: dict[Tensor, str] = {parameters[name]: name for name in reversed(given)}
    unused = [str(name) for name in state if name not in parameters]
    if missing := [name for name, tensor in parameters.items() if tensor not in sources]:
        raise _missing(missing, unused)
    for name, value in given.items():
        _check_assignable(name, value, parameters[name])
    if strict and unused:
        is_listed = any(part.isdigit() for name in unused for part in name.split("."))
        raise ArgumentError(
            f"the module has no parameter for these unused weights: {_listed(unused)}.\n"
            "Pass strict=False to ignore them."
            + (" Layers count only in a ModuleList, not in a plain list." if is_listed else "")
        )
    loaded = {name: as_parameter(name, given[name], tensor) for tensor, name in sources.items()}
    for name, tensor in parameters.items():
        source = sources[tensor]
        is_tied = name not in given or _are_equal(given[name], given[source])
        loaded[name] = loaded[source] if is_tied else as_parameter(name, given[name], tensor)
    return loaded


def _missing(missing: Sequence[str], unused: Sequence[str]) -> MissingWeightError:
    first, *others = missing
    near = difflib.get_close_matches(first, unused, n=3, cutoff=0.5)
    return MissingWeightError(
        f"the weight {first!r} is missing"
        + (f", and so {'are' if others[1:] else 'is'} {_listed(others)}." if others else ".")
        + (f"\nThese were given and match no parameter: {_listed(near)}." if near else "")
    )


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + (f" and {more} more" if more > 0 else "")


def _check_assignable(name: str, value: Any, parameter: Tensor) -> None:
    dtype, shape = DType(value.dtype), shape_of(value)
    problem = (
        f"the weight {name!r} is {dtype.name}{show(shape)}, which is not assignable to a "
        f"parameter of {parameter.dtype.name}{parameter.shape}."
    )
    if shape != parameter._sizes:
        advice = "\nTranspose it first." if shape[::-1] == parameter._sizes else ""
        raise ShapeError(problem + advice)
    if dtype != parameter.dtype:
        raise DTypeError(
            f"{problem}\nCast it, or build the module under default_dtype(DType.{dtype.name})."
        )


def _are_equal(lhs: Any, rhs: Any) -> bool:
    if lhs is rhs:
        return True
    if any(isinstance(x, Tensor) and not x.real for x in (lhs, rhs)):
        return False  # comparing would compute them
    return np.array_equal(host.as_numpy(lhs), host.as_numpy(rhs))
