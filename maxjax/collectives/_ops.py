"""The two ops behind each collective: one over a list of tensors, and one on a mapped axis."""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._dispatch import host, mode
from maxjax._dispatch.define import call_op
from maxjax._kit.op import Op, Spec, Statics, variant
from maxjax._kit.ranks import RANKS
from maxjax._kit.roles import Exacts
from maxjax._kit.traits import Parallel
from maxjax._types.device import DeviceRef
from maxjax.collectives._kinds import AllGather, Broadcast, Collective, ReduceScatter
from maxjax.collectives._primitive import cannot_span_processes, exchange
from maxjax.collectives._ranks import alike, check_devices, meet
from maxjax.errors import ShapeError, UsageError

# An op for each collective, so that errors and printed graphs have its name.
_op = functools.cache(Op)


def over_list(
    collective: Collective, inputs: list[object], devices: Sequence[DeviceRef] | None
) -> list[Array]:
    """Calls a collective with one tensor per device. Tracers may have no devices to give."""
    recorded = mode.current_recorder() is not None
    op = variant(_OVER_LIST, 0, False, collective.name)
    return call_op(op, inputs, collective, devices, recorded)


def _over_list(
    inputs: Exacts, collective: Collective, devices: Sequence[DeviceRef] | None, recorded: bool
) -> list[Array]:
    inputs = [host.narrowed(x, "inputs") for x in inputs]
    if devices is not None:
        ranks, jax_devices = meet(repr(collective), inputs, devices)
    elif jax.process_count() == 1:
        ranks, jax_devices = alike(inputs, 1), None
    else:
        raise cannot_span_processes()
    collective = collective.among(ranks)
    if recorded and ranks != alike(inputs, jax.process_count()):
        raise ShapeError(
            "in a graph or a lazy block, every process must pass the same shapes, since the "
            "results' types are fixed before the processes meet.\nPad them, or call it eagerly."
        )
    joins_scalars = isinstance(collective, AllGather) and not inputs[0].ndim
    if joins_scalars and mode.current_trace() is not None:
        inputs = [jnp.expand_dims(x, 0) for x in inputs]  # the transpose gives vectors back
    return exchange(collective, inputs, jax_devices)


def _over_list_rule(
    inputs: list[Spec], collective: Collective, devices: Sequence[DeviceRef], recorded: bool
) -> list[Spec]:
    check_devices(devices)
    collective = collective.among(alike(inputs, jax.process_count()))
    ranks = enumerate(zip(inputs, devices, strict=True), jax.process_index() * len(inputs))
    return [Spec(collective.result_shape(x.shape, i), x.dtype, device) for i, (x, device) in ranks]


def _on_ranks(
    ranks: tuple[DeviceRef, ...],
    inputs: list[Spec],
    collective: Collective,
    devices: tuple[DeviceRef, ...],
    recorded: bool,
) -> tuple[Op, Statics] | None:
    if isinstance(collective, Broadcast) and set(devices) == set(ranks):
        collective = Broadcast(ranks.index(devices[0]))
    elif devices != ranks or any(x.device != d for x, d in zip(inputs, ranks, strict=True)):
        return None
    return _op(_on_axis, collective.name, axes=_MIXES), (1, collective, RANKS, len(ranks))


def _mixed_sizes(inputs: tuple[Spec], collective: Collective, **_: object) -> object:
    shape = inputs[0].shape
    return tuple(shape[axis] for axis in collective.mixed_axes if shape)


_MIXES = Parallel(exact=_mixed_sizes)
_OVER_LIST = Op(
    _over_list, "", _over_list_rule, spans_devices=True, on_axis=_on_ranks, id="collective"
)


def on_axis(collective: Collective, inputs: list[object], axis_name: Hashable) -> list[Array]:
    """Calls a collective inside the user's `shard_map`, `pmap` or named `vmap`."""
    if len(inputs) != 1:
        raise UsageError(
            f"with axis_name, inputs must be a list of one tensor, got {len(inputs)}.\n"
            "Each rank passes its own."
        )
    count = axis_size(axis_name)
    return call_op(_op(_on_axis, collective.name), inputs, collective, axis_name, count)


def axis_size(axis_name: Hashable) -> int:
    try:
        return lax.axis_size(axis_name)
    except NameError:
        raise UsageError(
            f"axis_name {axis_name!r} names no mapped axis here.\nUse it inside a jax.shard_map "
            "or jax.pmap with that axis, or leave it out and pass one tensor per device."
        ) from None
    except jax.errors.InconclusiveDimensionOperation:
        raise ShapeError(
            f"the mapped axis {axis_name!r} has a symbolic size, and JAX's collectives need to "
            "know the number of ranks.\nFix that size. Those of the other axes may be symbolic."
        ) from None


def _on_axis(inputs: Exacts, collective: Collective, axis_name: object, count: int) -> list[Array]:
    collective = collective.among(alike(inputs, count))
    if isinstance(collective, ReduceScatter) and not collective.is_even:
        raise ShapeError(
            f"axis {collective.axis} has size {sum(collective.lengths)}, which does not divide "
            f"among the {count} ranks of {axis_name!r}.\n"
            "The ranks of a mapped function share one shape: pad the axis first."
        )
    return [collective(inputs[0], axis_name)]
