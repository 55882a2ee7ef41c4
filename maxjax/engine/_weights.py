"""Finds a graph's weights, and puts them on their devices."""

from collections.abc import Mapping

import jax
import numpy as np

from maxjax._dispatch import host
from maxjax._dispatch.handles import Handle, storage_of
from maxjax._dispatch.lazy import LazySymbol, realize
from maxjax._dispatch.operands import as_weight
from maxjax._ir.program import Kind, Program, Value
from maxjax._kit.op import Spec
from maxjax._kit.packed import unpack
from maxjax._kit.repacking import share_repacked
from maxjax._kit.weights import check_present, check_weight
from maxjax._types.device import DeviceRef, jax_device
from maxjax.graph._recorder import Constant
from maxjax.graph.weights._cursor import as_stored
from maxjax.graph.weights._stored import StoredTensor, release


def find_weights(program: Program, registry: Mapping[str, object]) -> dict[Value, Constant]:
    declared = {name: value for value, kind, name in program.inputs if kind is Kind.WEIGHT}
    unused = [str(name) for name in registry.keys() if name not in declared]  # noqa: SIM118
    check_present([x for x in declared if x not in registry], unused, " from weights_registry")
    return {value: _checked(name, registry[name], value) for name, value in declared.items()}


def _checked(name: str, given: object, declared: Value) -> Constant:
    if stored := as_stored(given):
        return _read(name, stored, declared)
    weight = as_weight(name, given)
    if isinstance(weight, Handle):
        storage = storage_of(weight)
        if not isinstance(storage.value, LazySymbol):
            storage.read()
        weight = storage.snapshot()
    check_weight(name, weight, declared)
    return weight


def _read(name: str, stored: StoredTensor, declared: Value) -> jax.Array:
    """Converts a checkpoint's tensor and places it at once, so that no two copies pile up."""
    dtype = declared.dtype if stored.converts_to(declared.dtype) else stored.dtype
    check_weight(name, Spec(stored.shape, dtype), declared)
    values = stored.read() if dtype == stored.dtype else host.cast_quietly(stored.read(), dtype)
    placed = host.upload(values, declared.device)
    release(stored.raw)
    return placed


def place(value: Constant, device: DeviceRef) -> jax.Array:
    """Returns a constant on a device. Host data is copied, and a lazy tensor stays unrealized."""
    if isinstance(value, np.ndarray):
        placed = host.upload(value, device)
        release(value)
        return placed
    array = realize(value, reveal=False) if isinstance(value, LazySymbol) else value
    with jax.enable_x64(True):
        placed = jax.device_put(unpack(array), jax_device(device))
    if isinstance(array, jax.Array) and placed is not array and placed.sharding == array.sharding:
        share_repacked(array, placed)
    return placed
