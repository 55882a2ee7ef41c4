"""Loads a weight straight into a sharding, so that no device holds the whole of it."""

import fnmatch
from collections.abc import Mapping
from typing import TypeAlias

import jax
import numpy as np
from jax.sharding import Sharding

from maxjax._dispatch import host
from maxjax._dispatch.handles import storage_of
from maxjax._dispatch.storage import is_sharded
from maxjax._kit.shapes import show
from maxjax.errors import ArgumentError, ShapeError, UsageError
from maxjax.tensor import Tensor

Shardings: TypeAlias = Mapping[str, Sharding]


def shardings_of(parameters: Mapping[str, Tensor], given: Shardings) -> dict[Tensor, Sharding]:
    """Returns the sharding of each parameter that is to have one. Tied ones share it."""
    if not (isinstance(given, Mapping) and all(isinstance(x, Sharding) for x in given.values())):
        raise UsageError(
            "shardings must map names or patterns to JAX's shardings.\n"
            'Pass, say, {"up.weight": jax.NamedSharding(mesh, jax.P("x"))}.'
        )
    chosen: dict[Tensor, Sharding] = {}
    for pattern, sharding in given.items():
        if not (names := [name for name in parameters if fnmatch.fnmatchcase(name, pattern)]):
            raise ArgumentError(f"shardings has {pattern!r}, which matches no parameter.")
        for name in names:
            chosen.setdefault(parameters[name], sharding)
    held = {x: storage_of(x).value for x in parameters.values()}
    return {x: array.sharding for x, array in held.items() if is_sharded(array)} | chosen


def sharded(name: str, weight: object, sharding: Sharding) -> jax.Array:
    """Copies each local device's part of a weight."""
    values = host.as_numpy(weight)
    try:
        parts = sharding.addressable_devices_indices_map(values.shape)
    except (ValueError, IndexError, AssertionError) as error:  # by JAX's version
        raise ShapeError(
            f"the weight {name!r} of shape {show(values.shape)} does not divide as {sharding}."
        ) from error
    with jax.enable_x64(True):
        shards = [jax.device_put(np.array(values[at]), device) for device, at in parts.items()]
        return jax.make_array_from_single_device_arrays(values.shape, sharding, shards)
