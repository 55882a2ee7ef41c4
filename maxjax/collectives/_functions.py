"""The collectives as users call them."""

import operator
import typing
from collections.abc import Hashable, Iterable

import jax
import numpy as np
from jax import Array

from maxjax._dispatch.define import call_op, composite
from maxjax._dispatch.handles import Handle, described, device_of, unwrapped
from maxjax._dispatch.storage import is_sharded, location
from maxjax._kit.moving import copy
from maxjax._kit.roles import Operand, Operands
from maxjax._kit.shapes import is_static, is_tensor, show
from maxjax._types.defaults import resolve_device
from maxjax._types.device import DeviceRef
from maxjax.collectives._kinds import (
    REDUCTIONS,
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Collective,
    Permute,
    ReduceScatter,
)
from maxjax.collectives._ops import on_axis, over_list
from maxjax.collectives._primitive import traced_device
from maxjax.collectives._ranks import check_devices
from maxjax.errors import ArgumentError, DeviceError, UsageError
from maxjax.ops.placement import transfer_to
from maxjax.ops.rounding import cast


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
def allreduce(inputs: Operands, op: str = "sum", *, axis_name: Hashable = None) -> list[Array]:
    """Reduces one tensor per device, element by element, and gives each device the result.

    Args:
        op: "sum", "mean", "min", "max" or "prod". As in `mean`, a mean of integers is rounded
            toward zero, and one of bools is float32. A NaN wins a minimum or a maximum, and
            ranks that tie share its gradient equally.

    The other arguments are as in `allreduce_sum`.

    Example:
        >>> inputs = [Tensor([i, -i]).to(DeviceRef.CPU(i)) for i in (1, 2)]
        >>> [largest.tolist() for largest in F.allreduce(inputs, op="max")]
        [[2.0, -1.0], [2.0, -1.0]]
    """
    if not isinstance(op, str) or op not in REDUCTIONS:
        raise ArgumentError(f"op must be one of {', '.join(map(repr, REDUCTIONS))}, got {op!r}.")
    tensors = listed("inputs", inputs)
    if op == "mean":
        tensors = [_without_bools(unwrapped(x)) for x in tensors]
    return _call(AllReduce(op), tensors, axis_name)


def _without_bools(x: Operand) -> object:
    return cast(x, np.float32) if getattr(described(x), "dtype", None) == np.bool_ else x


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
    return _call(AllGather(integer("axis", axis)), inputs, axis_name)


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
    return _call(ReduceScatter(integer("axis", axis)), _inputs(inputs, signal_buffers), axis_name)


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
    collective = Broadcast(integer("root", root))
    if isinstance(input, list | tuple):
        if len(input) != 1:
            raise UsageError(f"input must be one tensor, got a sequence of {len(input)}.")
        (input,) = input
    targets = target_devices(devices, axis_name)
    if axis_name is not None:
        return on_axis(collective, [input], axis_name)
    check_devices(targets, "devices")
    source = device_or_none(input, "input") or targets[0]
    if source not in targets:
        input, source = transfer_to(input, targets[0]), targets[0]
    order = [source, *(target for target in targets if target != source)]
    copies = over_list(collective, [input] * len(order), order)
    return [copies[order.index(target)] for target in targets]


@composite
def all_to_all(
    inputs: Operands, split_axis: int = 0, concat_axis: int = 0, *, axis_name: Hashable = None
) -> list[Array]:
    """Cuts one tensor per device into equal parts, and gives the i-th device every i-th part.

    Args:
        split_axis: The axis to cut, which must divide evenly among the ranks.
        concat_axis: The axis along which a device joins what it gets, in order of rank.

    The other arguments are as in `allreduce_sum`.

    Example:
        >>> inputs = [Tensor([1, 2]).to(DeviceRef.CPU(0)), Tensor([3, 4]).to(DeviceRef.CPU(1))]
        >>> [x.tolist() for x in F.all_to_all(inputs)]
        [[1.0, 3.0], [2.0, 4.0]]
    """
    collective = AllToAll(integer("split_axis", split_axis), integer("concat_axis", concat_axis))
    return _call(collective, listed("inputs", inputs), axis_name)


@composite
def collective_permute(
    inputs: Operands, pairs: Iterable[Iterable[int]], *, axis_name: Hashable = None
) -> list[Array]:
    """Sends tensors between ranks. A rank that is sent nothing gets zeros.

    Args:
        pairs: Each is `(source, target)`: positions in `inputs`, or on the mapped axis. No rank
            may send twice, or receive twice.

    The other arguments are as in `allreduce_sum`.

    Example:
        >>> inputs = [Tensor([i + 1]).to(DeviceRef.CPU(i)) for i in range(3)]
        >>> [x.tolist() for x in F.collective_permute(inputs, [(0, 1), (1, 2)])]
        [[0.0], [1.0], [2.0]]
    """
    return _call(Permute(_pairs(pairs)), listed("inputs", inputs), axis_name)


def _pairs(given: Iterable[Iterable[int]]) -> tuple[tuple[int, int], ...]:
    try:
        pairs = [(operator.index(source), operator.index(target)) for source, target in given]
    except (TypeError, ValueError):
        raise UsageError(f"pairs must be (source, target) pairs of ints, got {given!r}.") from None
    for role, ranks in zip(("source", "target"), zip(*pairs, strict=True), strict=False):
        if len(set(ranks)) < len(ranks):
            raise ArgumentError(f"pairs must not repeat a {role}, got {show(pairs)}.")
    return tuple(sorted(pairs))


def target_devices(
    given: object, axis_name: Hashable, argument: str = "devices"
) -> list[DeviceRef]:
    """Returns the devices that results go to, or none where `axis_name` stands for them."""
    if (given is None) == (axis_name is None):
        raise UsageError(f"exactly one of {argument} and axis_name is needed.")
    if axis_name is not None:
        return []
    if not (items := listed(argument, given)):
        raise ArgumentError(f"{argument} must hold at least one device.")
    return [device_of(x) if isinstance(x, Handle) else DeviceRef.from_device(x) for x in items]


def _call(collective: Collective, inputs: list[object], axis_name: Hashable) -> list[Array]:
    if axis_name is not None:
        return on_axis(collective, inputs, axis_name)
    if not inputs:
        raise ArgumentError("inputs must hold at least one tensor.")
    _check_not_mapped(inputs)
    devices = [
        device for i, x in enumerate(inputs) if (device := device_or_none(x, f"inputs[{i}]"))
    ]
    return over_list(collective, inputs, devices if len(devices) == len(inputs) else None)


def _check_not_mapped(inputs: list[object]) -> None:
    """Refuses a call without `axis_name` inside a mapped function.

    A list of one is its own sum, which inside a mapped function would pass for the real one.
    """
    if len(inputs) == 1 and (axes := jax.sharding.get_abstract_mesh().manual_axes):
        raise UsageError(
            "axis_name is needed inside jax.shard_map or jax.pmap.\n"
            f"The mapped axes here are {', '.join(map(repr, axes))}."
        )


def device_or_none(x: object, name: str) -> DeviceRef | None:
    """Returns a tensor's device, or None if a JAX transform hides it."""
    value = described(x)
    if isinstance(value, jax.core.Tracer):
        return traced_device(value)
    if is_sharded(value):
        count = typing.cast(Array, value).sharding.num_devices
        raise DeviceError(
            f"{name} must be on one device, but is on {count}.\n"
            "For a sharded array, call this inside jax.shard_map with axis_name."
        )
    return location(value) or resolve_device()


def _inputs(inputs: object, signal_buffers: object) -> list[object]:
    inputs = listed("inputs", inputs)
    if signal_buffers is not None:
        count = len(listed("signal_buffers", signal_buffers))
        if count != len(inputs):
            raise ArgumentError(
                f"the number of signal_buffers must match the number of inputs, got {count} for "
                f"{len(inputs)}.\nPass one per input, or leave them out."
            )
    return inputs


def listed(argument: str, items: object) -> list[object]:
    if is_tensor(items) or not isinstance(items, Iterable):
        raise UsageError(
            f"{argument} must be a list with an item per device, got {type(items).__name__}."
        )
    return list(items)


def integer(argument: str, value: object) -> int:
    if not is_static(value):
        raise ArgumentError(f"{argument} must be one int, got {value!r}.")
    return int(value)
