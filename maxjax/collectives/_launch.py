"""Runs a collective on one array per device, as a single program that spans the devices."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Wrapped

from maxjax._kit.ranks import one_at_a_time
from maxjax.collectives._kinds import Collective, Shape
from maxjax.custom._tiling import resized

AXIS = "ranks"

Devices = tuple[jax.Device, ...]  # one for each rank, of every process


_resized = jax.jit(resized, static_argnums=1)


def local_ranks(devices: Sequence[jax.Device]) -> list[int]:
    process = jax.process_index()
    return [rank for rank, device in enumerate(devices) if device.process_index == process]


@functools.lru_cache(maxsize=64)
def _sharding(devices: Devices) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), (AXIS,)), PartitionSpec(AXIS))


def joined(parts: Sequence[Array], devices: Devices) -> Array:
    """Views this process's arrays as shards of one, along axis 0. Nothing is copied."""
    length, *rest = parts[0].shape
    shape = (length * len(devices), *rest)
    return jax.make_array_from_single_device_arrays(shape, _sharding(devices), list(parts))


def shards(whole: Array, devices: Sequence[jax.Device]) -> list[Array]:
    """Returns this process's parts of an array, in the order of `devices`."""
    by_device = {shard.device: shard.data for shard in whole.addressable_shards}
    return [by_device[device] for device in devices if device in by_device]


def mapped(function: Callable[[Array], Array], devices: Devices) -> Wrapped:
    """Compiles a function of one rank's array as a function of the `joined` array."""
    mesh, spec = _sharding(devices).mesh, _sharding(devices).spec
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec))


@functools.lru_cache(maxsize=256)
def _program(collective: Collective, devices: Devices, shape: Shape, dtype: np.dtype) -> Wrapped:
    """Makes a `jax.jit` for each type, so that JAX frees what this cache drops."""
    return mapped(functools.partial(collective, axis_name=AXIS), devices)


@functools.lru_cache(maxsize=256)
def _zeros(shape: Shape, dtype: np.dtype, device: jax.Device) -> Callable[[], Array]:
    sharding = jax.sharding.make_single_device_sharding(device)
    return jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=sharding)


def _fit(x: Array, shape: Shape) -> Array:
    return x if x.shape == shape else _resized(x, shape)


def launch(collective: Collective, inputs: Sequence[Array], devices: Devices) -> list[Array]:
    """Returns this process's results, in new memory."""
    ranks, dtype = local_ranks(devices), inputs[0].dtype
    padded = collective.padded_shape(inputs[0].shape) or (1,)
    shapes = [collective.result_shape(inputs[0].shape, rank) for rank in ranks]
    with jax.set_mesh(None):  # the user's own mesh would claim every program
        if not math.prod(padded):
            return [_zeros(s, dtype, devices[r])() for s, r in zip(shapes, ranks, strict=True)]
        parts = []
        for x, rank in zip(inputs, ranks, strict=True):
            device, is_read = devices[rank], collective.reads(rank)
            if not (x.committed and x.sharding.device_set == {device}):
                x = jax.device_put(x, device) if is_read else _zeros(x.shape, x.dtype, device)()
            parts.append(_fit(x, padded))
        with one_at_a_time:
            result = _program(collective, devices, padded, dtype)(joined(parts, devices))
            if devices[0].platform == "cpu":
                result.block_until_ready()  # queued collectives deadlock before JAX 0.12
        return list(map(_fit, shards(result, devices), shapes))
