"""The list form as a JAX primitive, so that JAX's transforms work over it.

Where the arrays are real, as under a plain `jax.grad` or `jax.vmap`, every step is a collective
between their devices. Under `jax.jit` a value has no device, and the same results are computed
wherever the program runs.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from maxjax._dispatch.storage import is_sharded
from maxjax._types.device import DeviceRef, device_of, jax_device
from maxjax.collectives._kinds import AllGather, AllReduce, Collective
from maxjax.collectives._launch import AXIS, launch, local_ranks
from maxjax.collectives._ranks import check_devices
from maxjax.custom._tiling import resized
from maxjax.errors import UsageError

# The JAX devices of all ranks, or None while the inputs are tracers that hide them.
Places = tuple[jax.Device, ...] | None

_exchange = Primitive("collective")
_exchange.multiple_results = True


def exchange(collective: Collective, inputs: Sequence[Array], devices: Places) -> list[Array]:
    return list(_exchange.bind(*inputs, collective=collective, devices=devices))


def traced_device(x: object) -> DeviceRef | None:
    """Returns the device of the array behind a tracer, which `jax.grad` has and `jit` has not."""
    value = x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x
    return None if is_sharded(value) else device_of(value)


def cannot_span_processes() -> UsageError:
    return UsageError(
        "a list of tensors cannot reach other processes under jax.jit or jax.vmap.\n"
        "Call it outside, or use jax.shard_map and pass axis_name."
    )


def _devices_of(inputs: Sequence[object]) -> Places:
    found = [device for x in inputs if (device := traced_device(x))]
    if len(found) < len(inputs):
        return None
    check_devices(found)
    return tuple(map(jax_device, found))


def _ranks(inputs: Sequence[object], devices: Places) -> Sequence[int]:
    return local_ranks(devices) if devices else range(len(inputs))


def _run(*inputs: Array, collective: Collective, devices: Places) -> list[Array]:
    if devices := devices or _devices_of(inputs):
        return launch(collective, [jnp.asarray(x) for x in inputs], devices)
    return _in_one_place(*inputs, collective=collective, devices=None)


def _in_one_place(*inputs: Array, collective: Collective, devices: Places) -> list[Array]:
    if devices and len(devices) > len(inputs):
        raise cannot_span_processes()
    shape = inputs[0].shape
    stacked = jnp.stack([resized(x, collective.padded_shape(shape)) for x in inputs])
    results = jax.vmap(functools.partial(collective, axis_name=AXIS), axis_name=AXIS)(stacked)
    return [resized(results[i], collective.result_shape(shape, i)) for i in range(len(inputs))]


def _result_types(*inputs: ShapedArray, collective: Collective, devices: Places) -> list[object]:
    return [
        x.update(shape=collective.result_shape(x.shape, rank), weak_type=False)
        for x, rank in zip(inputs, _ranks(inputs, devices), strict=True)
    ]


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, collective: Collective, devices: Places
) -> object:
    # Tangents and cotangents can be anywhere, so they are told where the primals are.
    devices = devices or _devices_of(primals)
    results = exchange(collective, primals, devices)
    tangents = list(map(ad.instantiate_zeros, tangents))
    if not isinstance(collective, AllReduce) or collective.is_linear:
        return results, exchange(collective, tangents, devices)
    # A gather is linear, and JAX can differentiate the reduction that follows it on each rank.
    gather = AllGather(0, (1,) * len(devices or primals))
    stacks = [exchange(gather, [x[None] for x in xs], devices) for xs in (primals, tangents)]
    pairs = zip(*stacks, strict=True)
    return results, [jax.jvp(collective.of_stack, [x], [tangent])[1] for x, tangent in pairs]


def _transpose(
    cotangents: Sequence[Array], *inputs: object, collective: Collective, devices: Places
) -> object:
    filled = list(map(ad.instantiate_zeros, cotangents))
    results = exchange(collective.transposed(), filled, devices)
    return [
        result if ad.is_undefined_primal(x) and collective.reads(rank) else None
        for result, x, rank in zip(results, inputs, _ranks(inputs, devices), strict=True)
    ]


def _batch(
    inputs: Sequence[Array], axes: Sequence[int | None], *, collective: Collective, devices: Places
) -> object:
    pairs = list(zip(inputs, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    stacks = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in pairs
    ]
    return exchange(collective.batched(), stacks, devices), [0] * len(inputs)


_exchange.def_impl(_run)
_exchange.def_abstract_eval(_result_types)
mlir.register_lowering(_exchange, mlir.lower_fun(_in_one_place))
ad.primitive_jvps[_exchange] = _jvp
ad.primitive_transposes[_exchange] = _transpose
batching.primitive_batchers[_exchange] = _batch
