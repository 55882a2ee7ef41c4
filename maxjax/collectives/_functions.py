"""The collectives as users call them."""

from collections.abc import Hashable, Iterable
from typing import Any

import jax
from jax import Array

from maxjax._dispatch.define import call_op, composite
from maxjax._dispatch.handles import Handle, described, device_of
from maxjax._dispatch.storage import is_sharded, location
from maxjax._kit.moving import copy
from maxjax._kit.roles import Operand, Operands
from maxjax._kit.shapes import is_static, is_tensor
from maxjax._types.defaults import resolve_device
from maxjax._types.device import DeviceRef
from maxjax.collectives._kinds import AllGather, AllReduce, Broadcast, Collective, ReduceScatter
from maxjax.collectives._ops import on_axis, over_list
from maxjax.collectives._primitive import traced_device
from maxjax.collectives._ranks import check_devices
from maxjax.errors import ArgumentError, DeviceError, UsageError
from maxjax.ops.placement import transfer_to


@composite
def allreduce_sum(
    inputs: Operands, signal_buffers: object = None, *, axis_name: Hashable = None
) -> list[Array]:
    """Returns the sum of one tensor per device, on each of those devices.

    Args:
        inputs: Tensors of one shape and dtype. In a job of several processes, each passes its
            own, and the sum is over all of them.
        signal_buffers: One per input, if given. XLA needs none, so they are only counted.
        axis_name: An axis of the enclosing `jax.shard_map` or `jax.pmap` to sum over. `inputs`
            and the result are then lists of one.

    Raises:
        ValueError: If a device repeats, or shapes, dtypes or counts differ.

    Example:
        >>> inputs = [Tensor([i, 10]).to(DeviceRef.CPU(i)) for i in (1, 2)]
        >>> [(total.tolist(), total.device.id) for total in F.allreduce_sum(inputs)]
        [([3.0, 20.0], 1), ([3.0, 20.0], 2)]
    """
    return _call(AllReduce(), _inputs(inputs, signal_buffers), axis_name)


@composite
def allgather(
    inputs: Operands, signal_buffers: object = None, axis: int = 0, *, axis_name: Hashable = None
) -> list[Array]:
    """Returns one tensor per device joined along an axis, on each of those devices.

    Their lengths along `axis` may differ, and scalars join into a vector. Fewer than two tensors
    come back unchanged. The other arguments are as in `allreduce_sum`.

    Example:
        >>> inputs = [Tensor([1, 2]).to(DeviceRef.CPU(0)), Tensor([3]).to(DeviceRef.CPU(1))]
        >>> [whole.tolist() for whole in F.allgather(inputs)]
        [[1.0, 2.0, 3.0], [1.0, 2.0, 3.0]]
    """
    inputs = _inputs(inputs, signal_buffers)
    if len(inputs) < 2 and axis_name is None and jax.process_count() == 1:
        _check_not_mapped(inputs)
        return [call_op(copy, x) for x in inputs]
    return _call(AllGather(_integer("axis", axis)), inputs, axis_name)


@composite
def reduce_scatter(
    inputs: Operands, signal_buffers: object = None, axis: int = -1, *, axis_name: Hashable = None
) -> list[Array]:
    """Sums one tensor per device, and gives the i-th device the i-th part along an axis.

    If the axis does not divide evenly the first parts are one longer; with `axis_name` it has to.
    The other arguments are as in `allreduce_sum`.

    Example:
        >>> inputs = [Tensor([1, 2, 3]).to(DeviceRef.CPU(i)) for i in range(2)]
        >>> [part.tolist() for part in F.reduce_scatter(inputs)]
        [[2.0, 4.0], [6.0]]
    """
    return _call(ReduceScatter(_integer("axis", axis)), _inputs(inputs, signal_buffers), axis_name)


@composite
def distributed_broadcast(
    input: Operand, devices: object = None, *, axis_name: Hashable = None, root: int = 0
) -> list[Array]:
    """Returns a copy of a tensor on each of some devices.

    Args:
        input: A tensor on any device, or a list of one.
        devices: Where the copies go. A signal buffer stands for its device.
        axis_name: In place of `devices`, an axis of the enclosing `jax.shard_map` or `jax.pmap`.
            The result is then a list of one.
        root: Whose `input` is sent: a process, or with `axis_name` a position on that axis.
            The others pass any tensor of the same shape and dtype.

    Example:
        >>> copies = F.distributed_broadcast(Tensor([7]), [DeviceRef.CPU(2), DeviceRef.CPU(0)])
        >>> [(x.tolist(), x.device.id) for x in copies]
        [([7.0], 2), ([7.0], 0)]
    """
    collective = Broadcast(_integer("root", root))
    if isinstance(input, list | tuple):
        if len(input) != 1:
            raise UsageError(f"input must be one tensor, got a sequence of {len(input)}.")
        (input,) = input
    if (devices is None) == (axis_name is None):
        raise UsageError("exactly one of devices and axis_name is needed.")
    if axis_name is not None:
        return on_axis(collective, [input], axis_name)
    given = _listed("devices", devices)
    targets = [device_of(x) if isinstance(x, Handle) else DeviceRef.from_device(x) for x in given]
    if not targets:
        raise ArgumentError("devices must hold at least one device.")
    check_devices(targets, "devices")
    source = _device(input, "input") or targets[0]
    if source not in targets:
        input, source = transfer_to(input, targets[0]), targets[0]
    order = [source, *(target for target in targets if target != source)]
    copies = over_list(collective, [input] * len(order), order)
    return [copies[order.index(target)] for target in targets]


def _call(collective: Collective, inputs: list[object], axis_name: Hashable) -> list[Array]:
    if axis_name is not None:
        return on_axis(collective, inputs, axis_name)
    if not inputs:
        raise ArgumentError("inputs must hold at least one tensor.")
    _check_not_mapped(inputs)
    devices = [device for i, x in enumerate(inputs) if (device := _device(x, f"inputs[{i}]"))]
    return over_list(collective, inputs, devices if len(devices) == len(inputs) else None)


def _check_not_mapped(inputs: list[object]) -> None:
    """A list of one is its own sum, which inside a mapped function would pass for the real one."""
    if len(inputs) == 1 and (axes := jax.sharding.get_abstract_mesh().manual_axes):
        raise UsageError(
            "axis_name is needed inside jax.shard_map or jax.pmap.\n"
            f"The mapped axes here are {', '.join(map(repr, axes))}."
        )


def _device(x: object, name: str) -> DeviceRef | None:
    """Returns a tensor's device, or None if a JAX transform hides it."""
    value: Any = described(x)
    if isinstance(value, jax.core.Tracer):
        return traced_device(value)
    if is_sharded(value):
        raise DeviceError(
            f"{name} must be on one device, but is on {value.sharding.num_devices}.\n"
            "For a sharded array, call this inside jax.shard_map with axis_name."
        )
    return location(value) or resolve_device()


def _inputs(inputs: object, signal_buffers: object) -> list[object]:
    inputs = _listed("inputs", inputs)
    if signal_buffers is not None:
        count = len(_listed("signal_buffers", signal_buffers))
        if count != len(inputs):
            raise ArgumentError(
                f"the number of signal_buffers must match the number of inputs, got {count} for "
                f"{len(inputs)}.\nPass one per input, or leave them out."
            )
    return inputs


def _listed(argument: str, items: object) -> list[Any]:
    if is_tensor(items) or not isinstance(items, Iterable):
        raise UsageError(
            f"{argument} must be a list with an item per device, got {type(items).__name__}."
        )
    return list(items)


def _integer(argument: str, value: Any) -> int:
    if not is_static(value):
        raise ArgumentError(f"{argument} must be one int, got {value!r}.")
    return int(value)
