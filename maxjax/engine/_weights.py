"""Checks a graph's weights and puts them on their devices."""

import difflib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from maxjax._dispatch import host
from maxjax._dispatch.lazy import LazySymbol, realize
from maxjax._dispatch.nodes import Symbol
from maxjax._dispatch.storage import Handle
from maxjax._kit.packed import unpack
from maxjax._kit.shapes import show, unwrapped
from maxjax._types.device import DeviceRef, jax_device
from maxjax.errors import DTypeError, MissingWeightError, ShapeError, UsageError


def find_weights(declared: Mapping[str, Symbol], registry: Mapping[str, Any]) -> dict[Symbol, Any]:
    return {symbol: _find(name, symbol, registry) for name, symbol in declared.items()}


def _find(name: str, symbol: Symbol, registry: Mapping[str, Any]) -> Any:
    if name not in registry:
        near = difflib.get_close_matches(name, list(map(str, registry)), n=3)
        advice = f"\nIt has {', '.join(map(repr, near))}." if near else ""
        raise MissingWeightError(f"the weight {name!r} is missing from weights_registry.{advice}")
    value = unwrapped(registry[name])
    if isinstance(value, Handle):
        if not isinstance(value._storage.value, LazySymbol):
            value._storage.read()
        value = value._storage.snapshot()
    elif not isinstance(value, jax.Array):
        if not host.is_host_array(value):
            raise UsageError(f"the weight {name!r} must be an array, got {type(value).__name__}.")
        value = host.as_numpy(value)
    if (value.dtype, value.shape) != (symbol.dtype, symbol.shape):
        raise (ShapeError if value.dtype == symbol.dtype else DTypeError)(
            f"the weight {name!r} is {value.dtype}{show(value.shape)}, but the graph needs "
            f"{symbol.dtype}{show(symbol.shape)}."
        )
    return value


def place(value: Any, device: DeviceRef) -> jax.Array:
    """Returns a constant on a device. Host data is copied, and a lazy tensor stays unrealized."""
    if isinstance(value, np.ndarray):
        return host.upload(value, device)
    if isinstance(value, LazySymbol):
        value = realize(value, reveal=False)
    with jax.enable_x64(True):
        return jax.device_put(unpack(value), jax_device(device))
