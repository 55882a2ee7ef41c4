"""How a trial is run: by `shard_map`, `pmap` or the list form, or as a host's copy."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxjax import collectives
from maxjax.collectives._command.trials import Trial
from maxjax.collectives._launch import AXIS, Devices, joined, shards
from maxjax.ops import reductions

_GROUPS = "groups"
_Item = TypeVar("_Item")

Buffers = Sequence[Array | np.ndarray]  # one that spans the ranks, or one for each local rank


class Route(NamedTuple):
    """`load` takes an array for each of `local_ranks`, and `read` gives one back from a result.

    In place, `run` consumes its buffers, and its result takes their place.
    """

    load: Callable[[list[np.ndarray]], Buffers]
    run: Callable[[Buffers], Buffers]
    read: Callable[[Buffers], Buffers] = list
    width: int = 1  # how many buffers it has


def _function(trial: Trial, root: int) -> Callable[..., list[Array]]:
    """Returns the public function of a list that a trial calls."""
    if trial.reduces_its_own_part:
        return collectives.all_to_all
    if trial.op != "sum":
        return functools.partial(collectives.allreduce, op=trial.op.replace("avg", "mean"))
    if trial.collective == "sendrecv":
        return functools.partial(collectives.collective_permute, pairs=trial.pairs)
    if trial.collective == "broadcast" and root:
        return functools.partial(collectives.distributed_broadcast, root=root)
    return {
        "all_reduce": collectives.allreduce_sum,
        "all_gather": collectives.allgather,
        "reduce_scatter": collectives.reduce_scatter,
        "broadcast": collectives.distributed_broadcast,
        "all_to_all": collectives.all_to_all,
        # XLA has no collective with a root, so these send more and keep what is asked for.
        "reduce": collectives.allreduce_sum,
        "gather": collectives.allgather,
        "scatter": collectives.all_to_all,
    }[trial.collective]  # type: ignore[return-value]


def _sent(trial: Trial, buffer: Array, position: Array) -> Array:
    """Returns what a rank passes to the collective."""
    if trial.in_place and trial.operation.takes_part:
        return lax.dynamic_index_in_dim(buffer.reshape(trial.parts, -1), position, keepdims=False)
    return buffer


def _kept(trial: Trial, buffer: Array, received: Array, position: Array) -> Array:
    """Returns what a rank is left with. In place, that is its buffer with the result in it."""
    if trial.collective == "scatter":
        received = received.reshape(trial.parts, -1)[trial.root]
    if trial.reduces_its_own_part:
        reduce = getattr(reductions, trial.op.replace("avg", "mean"))
        received = reduce(received.reshape(trial.parts, -1), axis=0, keepdims=False)
    if trial.operation.only_root_receives:
        return jnp.where(position == trial.root, received, buffer if trial.in_place else 0)
    if trial.in_place and trial.operation.gives_part:
        parts = buffer.reshape(trial.parts, -1)
        return lax.dynamic_update_index_in_dim(parts, received, position, 0).ravel()
    return received


def _unshared(x: np.ndarray, device: jax.Device) -> np.ndarray:
    """Returns an array that `jax.device_put` has to copy.

    A CPU device would share the memory of an aligned one, and could not donate it either.
    """
    if device.platform != "cpu":
        return x
    room = np.empty(x.size + 1, x.dtype)
    shifted = room[:-1] if room.ctypes.data % 16 else room[1:]
    shifted[:] = x
    return shifted


def _placed(trial: Trial, local: Devices, inputs: list[np.ndarray]) -> list[Array]:
    return [
        jax.device_put(_unshared(x, device) if trial.in_place else x, device)
        for x, device in zip(inputs, local, strict=True)
    ]


def _copy_route(trial: Trial, device: jax.Device) -> Route:
    if trial.collective == "to_device":
        return Route(
            lambda xs: [_unshared(xs[0], device)], lambda xs: [jax.device_put(xs[0], device)]
        )

    def to_host(buffers: Buffers) -> Buffers:
        # An array remembers its copy on the host, so each call takes a new view of it.
        view = joined([jnp.asarray(buffers[0])], (device,))
        return [np.array(view) if device.platform == "cpu" else np.asarray(view)]

    return Route(functools.partial(_placed, trial, (device,)), to_host)


def _on_one_rank(trial: Trial, buffer: Array) -> Array:
    position = lax.axis_index(AXIS)
    (received,) = _function(trial, trial.root)([_sent(trial, buffer, position)], axis_name=AXIS)
    return _kept(trial, buffer, received, position)


def _donated(trial: Trial) -> tuple[int, ...]:
    return (0,) if trial.in_place else ()


def _spanning(
    assemble: Callable[[list[np.ndarray]], Array], program: Callable[..., Array], local: Devices
) -> Route:
    return Route(
        lambda inputs: [assemble(inputs)],
        lambda buffers: [program(*buffers)],
        lambda result: shards(jnp.asarray(result[0]), local),
    )


def _shard_map_route(trial: Trial, devices: Devices, local: Devices) -> Route:
    """One program holds all groups, since on CPUs separate programs would take turns."""
    mesh = Mesh(np.array(devices).reshape(-1, trial.group_size), (_GROUPS, AXIS))
    spec = PartitionSpec((_GROUPS, AXIS))
    body = functools.partial(_on_one_rank, trial)
    mapped = jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec)

    def assemble(inputs: list[np.ndarray]) -> Array:
        shape, parts = (len(devices) * inputs[0].size,), _placed(trial, local, inputs)
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, spec), parts)

    return _spanning(assemble, jax.jit(mapped, donate_argnums=_donated(trial)), local)


def _pmap_route(trial: Trial, devices: Devices, local: Devices) -> Route:
    body = functools.partial(_on_one_rank, trial)
    spread = jax.pmap(jnp.copy, AXIS, devices=local)  # with another name, a result would recompile
    program = jax.pmap(body, AXIS, devices=devices, donate_argnums=_donated(trial))
    return _spanning(lambda inputs: spread(np.stack(inputs)), program, local)


def _list_route(trial: Trial, devices: Devices, local: Devices) -> Route:
    """The list form always returns new memory, so a program on each device stores its result."""
    function = _function(trial, devices[trial.root].process_index)
    positions = [jax.device_put(np.int32(devices.index(device)), device) for device in local]
    sent = jax.jit(functools.partial(_sent, trial))
    kept = jax.jit(
        functools.partial(_kept, trial), donate_argnums=_donated(trial), keep_unused=True
    )
    slices = trial.in_place and trial.operation.takes_part
    selects = trial.collective in ("reduce", "gather", "scatter")
    stores = trial.in_place or selects or trial.reduces_its_own_part

    def run(buffers: Buffers) -> Buffers:
        inputs = list(map(sent, buffers, positions)) if slices else buffers
        if trial.collective == "broadcast":
            source = local.index(devices[trial.root]) if devices[trial.root] in local else 0
            received = function(inputs[source], local)
        else:
            received = function(inputs)
        return list(map(kept, buffers, received, positions)) if stores else received

    return Route(functools.partial(_placed, trial, local), run, width=len(local))


ROUTES = {"shard_map": _shard_map_route, "pmap": _pmap_route, "list": _list_route}


def _cut(items: Iterable[_Item], lengths: Iterable[int]) -> list[list[_Item]]:
    rest = iter(items)
    return [list(itertools.islice(rest, length)) for length in lengths]


def _group_by_group(trial: Trial) -> Route:
    """Starts a program for each group. On GPUs none waits for the last, so all run at once."""
    trials = [replace(trial, groups=(group,)) for group in filter(trial.local, trial.groups)]
    routes = list(map(route, trials))
    ranks, widths = [len(x.local_ranks) for x in trials], [x.width for x in routes]

    def load(inputs: list[np.ndarray]) -> Buffers:
        return [x for r, own in zip(routes, _cut(inputs, ranks), strict=True) for x in r.load(own)]

    def run(buffers: Buffers) -> Buffers:
        results: list[Array | np.ndarray] = []
        for own_route, own in zip(routes, _cut(buffers, widths), strict=True):
            results += own_route.run(own)
            if not trial.can_queue:
                jax.block_until_ready(results)
        return results

    def read(result: Buffers) -> Buffers:
        return [x for r, own in zip(routes, _cut(result, widths), strict=True) for x in r.read(own)]

    return Route(load, run, read, sum(widths))


def route(trial: Trial) -> Route:
    if trial.has_several_programs:
        return _group_by_group(trial)
    devices = tuple(trial.devices[rank] for group in trial.groups for rank in group)
    local = tuple(trial.devices[rank] for rank in trial.local_ranks)
    if not local:  # another process's copy
        return Route(list, list)
    return (
        _copy_route(trial, local[0]) if trial.is_copy else ROUTES[trial.via](trial, devices, local)
    )
