"""MAX's ways to hand tensors out to devices, and to run a function on each."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from maxjax._dispatch.define import composite, named_in_errors, op, op_with
from maxjax._dispatch.handles import described, unwrapped
from maxjax._kit.roles import Exact, Exacts, Operand, Operands
from maxjax._kit.shapes import check_axis, is_static, is_tensor, show
from maxjax._types.defaults import resolve_device
from maxjax._types.device import DeviceRef
from maxjax.collectives import _bodies
from maxjax.collectives._functions import device_or_none, integer, listed, target_devices
from maxjax.collectives._kinds import Broadcast
from maxjax.collectives._ops import axis_size, on_axis
from maxjax.collectives._primitive import traced_device
from maxjax.collectives._ranks import alike, check_devices, check_types
from maxjax.errors import ArgumentError, DeviceError, ShapeError, UsageError
from maxjax.ops.joining import chunk
from maxjax.ops.placement import transfer_to

_T = TypeVar("_T")


@composite
def shard_and_stack(
    inputs: Operands, devices: object = None, axis: int = 0, *, axis_name: Hashable = None
) -> list[Array]:
    """Cuts tensors into equal parts, and stacks the i-th parts on the i-th device.

    Args:
        inputs: Tensors of one shape and dtype, on a CPU.
        devices: Where the stacks go. A device may repeat.
        axis: The axis of the inputs to cut, which must divide evenly.
        axis_name: In place of `devices`, an axis of the enclosing `jax.shard_map` or `jax.pmap`.
            Each rank gets a list of one: its part of its own inputs.

    Example:
        >>> inputs = [Tensor([1, 2]), Tensor([3, 4])]
        >>> stacks = F.shard_and_stack(inputs, [DeviceRef.CPU(2), DeviceRef.CPU(1)])
        >>> [(x.tolist(), x.device.id) for x in stacks]
        [([[1.0], [3.0]], 2), ([[2.0], [4.0]], 1)]
    """
    inputs, axis = _some("inputs", inputs), integer("axis", axis)
    targets = target_devices(devices, axis_name)
    count = len(targets) or axis_size(axis_name)
    for i, x in enumerate(inputs if targets else ()):
        device = device_or_none(unwrapped(x), f"inputs[{i}]")
        if device and not device.is_cpu():
            raise DeviceError(f"inputs must be on the host, but inputs[{i}] is on {device}.")
    parts = chunk(_stack_to_cut(inputs, axis, count), count, axis + 1 if axis >= 0 else axis)
    if axis_name is not None:
        return [_own_part(_stack(parts), axis_name, tuple(range(count)))]
    return [_sent(part, target) for part, target in zip(parts, targets, strict=True)]


@composite
def distributed_scatter(
    input_chunks: Operands,
    signal_buffers: object = None,
    *,
    axis_name: Hashable = None,
    root: int = 0,
) -> list[Array]:
    """Hands chunks out from one device, each to a group of neighbours in a list of devices.

    With c chunks and n devices, a group is ⌈n/c⌉ devices, and device i gets the chunk of its group.

    Args:
        input_chunks: Tensors on one device.
        signal_buffers: Two or more distinct devices, or a signal buffer on each.
        axis_name: In place of those, an axis of the enclosing `jax.shard_map` or `jax.pmap`.
            The chunks then share a shape and a dtype, and the result is a list of one.
        root: With `axis_name`, the position whose chunks are sent.

    Example:
        >>> devices = [DeviceRef.CPU(i) for i in range(4)]
        >>> [x.item() for x in F.distributed_scatter([Tensor(7), Tensor(8)], devices)]
        [7.0, 7.0, 8.0, 8.0]
    """
    chunks, root = _some("input_chunks", input_chunks), integer("root", root)
    targets = target_devices(signal_buffers, axis_name, "signal_buffers")
    count = len(targets) or axis_size(axis_name)
    group = -(-count // len(chunks))
    choices = tuple(rank // group for rank in range(count))
    if axis_name is not None:
        (sent,) = on_axis(Broadcast(root), [_stack(chunks)], axis_name)
        return [_own_part(sent, axis_name, choices)]
    if root:
        raise UsageError("root needs axis_name: without it the chunks go from where they are.")
    if count < 2:
        raise ArgumentError(f"signal_buffers must name at least 2 devices, got {show(targets)}.")
    check_devices(targets, "signal_buffers")
    found = (device_or_none(unwrapped(x), f"input_chunks[{i}]") for i, x in enumerate(chunks))
    if len(sources := dict.fromkeys(filter(None, found))) > 1:
        raise DeviceError(f"input_chunks must be on one device, got {show(list(sources))}.")
    return [_sent(chunks[i], target) for i, target in zip(choices, targets, strict=True)]


@named_in_errors
def parallel(inputs: list[_T] | tuple[_T, ...], body_fn: Callable[[_T], object]) -> list[_T]:
    """Returns `body_fn` of each tensor. Each call runs on the device of its tensor.

    Args:
        body_fn: Takes one tensor, and returns one tensor or a list of one.

    Example:
        >>> inputs = [Tensor([-1, i]).to(DeviceRef.CPU(i)) for i in (1, 2)]
        >>> [(x.tolist(), x.device.id) for x in F.parallel(inputs, F.relu)]
        [([0.0, 1.0], 1), ([0.0, 2.0], 2)]
    """
    if not callable(body_fn):
        raise UsageError(f"body_fn must be a function, got {type(body_fn).__name__}.")
    results: list = []
    for x in _some("inputs", inputs):
        returned = body_fn(x)
        values = list(returned) if isinstance(returned, list | tuple) else [returned]
        if len(values) != 1 or not is_tensor(values[0]):
            kinds = ", ".join(type(value).__name__ for value in values) or "nothing"
            raise ArgumentError(f"body_fn must return exactly one tensor, got {kinds}.")
        results += values
    return results


def _sent(x: Operand, target: DeviceRef) -> Array:
    value = described(unwrapped(x))
    if isinstance(value, jax.core.Tracer) and value.to_concrete_value() is not None:
        # Under jax.grad: a gradient comes back only to a value that is committed to its device.
        x = transfer_to(x, traced_device(value) or resolve_device())
    return transfer_to(x, target)


def _some(argument: str, items: object) -> list:
    if not (tensors := listed(argument, items)):
        raise ArgumentError(f"{argument} must hold at least one tensor.")
    return tensors


@op_with(id="stack_shards")
def _stack(inputs: Exacts) -> Array:
    check_types(alike(inputs, 1))
    return jnp.stack(list(inputs))


@op
def _stack_to_cut(inputs: Exacts, axis: int, count: int) -> Array:
    check_types(alike(inputs, 1))
    size = inputs[0].shape[check_axis(axis, inputs[0].ndim)]
    if is_static(size) and size % count:
        raise ShapeError(
            f"axis {axis} has size {size}, which does not divide among {count} devices."
        )
    return jnp.stack(list(inputs))


@op
def _own_part(parts: Exact, axis_name: object, choices: tuple[int, ...]) -> Array:
    return _bodies.own_row(parts, axis_name, choices)
