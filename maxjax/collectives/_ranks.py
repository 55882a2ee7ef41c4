"""Who takes part in a collective, and the checks that they agree."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.backend import backends

from maxjax._kit.shapes import rebind_advice, show
from maxjax._types.arrays import Shaped
from maxjax._types.device import DeviceRef, jax_device
from maxjax._types.dim import Length
from maxjax.errors import DeviceError, DTypeError, ShapeError, UsageError


class Rank(NamedTuple):
    """The type of one input, and where it comes from."""

    shape: tuple[Length, ...]
    dtype: np.dtype
    process: int
    position: int

    def __str__(self) -> str:
        owner = f" of process {self.process}" if jax.process_count() > 1 else ""
        return f"inputs[{self.position}]{owner}"


def alike(inputs: Sequence[Shaped], processes: int) -> list[Rank]:
    """Returns the ranks, if every process passes the same types as this one."""
    return [
        Rank(tuple(x.shape), x.dtype, process, position)
        for process in range(processes)
        for position, x in enumerate(inputs)
    ]


def meet(
    call: str, inputs: Sequence[Shaped], devices: Sequence[DeviceRef]
) -> tuple[list[Rank], tuple[jax.Device, ...]]:
    """Returns the ranks of every process, and their JAX devices.

    All processes then make the same checks on the same facts. So a mismatch is an error in each,
    where XLA would hang or abort.
    """
    if jax.process_count() == 1:
        check_devices(devices)
        return alike(inputs, 1), tuple(map(jax_device, devices))
    mine = [
        (x.shape, x.dtype.name, device.device_type, device.id, jax_device(device).id)
        for x, device in zip(inputs, devices, strict=True)
    ]
    ranks, found = [], []
    for process, (their_call, theirs) in enumerate(from_every_process([call, mine])):
        if their_call != call:
            raise UsageError(
                f"this process called {call}, but process {process} called {their_call}.\n"
                "All processes must make the same calls in the same order."
            )
        named = [DeviceRef(kind, number) for _, _, kind, number, _ in theirs]
        check_devices(named, f"the inputs of process {process}")
        _check_one_kind([devices[0], named[0]], "the inputs of all processes")
        by_id = {device.id: device for device in jax.devices(named[0].device_type.value)}
        for position, (shape, dtype, _, _, global_id) in enumerate(theirs):
            ranks.append(Rank(tuple(shape), np.dtype(dtype), process, position))
            found.append(by_id[global_id])
    return ranks, tuple(found)


def from_every_process(message: object) -> list[Any]:
    from jax.experimental import multihost_utils

    # Every process has to send as many bytes, without knowing what the others have to say.
    length = 1024 + 128 * max(map(jax.device_count, backends()))
    padded = np.frombuffer(json.dumps(message).ljust(length).encode(), np.uint8)
    with jax.core.eval_context(), jax.transfer_guard("allow"), jax.set_mesh(None):
        return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def check_devices(devices: Sequence[DeviceRef], argument: str = "inputs") -> None:
    if len(set(devices)) < len(devices):
        raise DeviceError(
            f"{argument} must not repeat a device, got {show(devices)}.\n"
            "Each rank needs a unique device: move tensors with .to(device) or F.transfer_to."
        )
    _check_one_kind(devices, argument)


def _check_one_kind(devices: Sequence[DeviceRef], argument: str) -> None:
    if len({device.device_type for device in devices}) > 1:
        raise DeviceError(f"{argument} must not mix CPUs and GPUs, got {show(devices)}.")


def check_types(ranks: Sequence[Rank], free_axis: int | None = None) -> None:
    """Checks for one dtype and one shape, but for the sizes along `free_axis`."""
    first = ranks[0]
    for rank in ranks[1:]:
        if rank.dtype != first.dtype:
            raise DTypeError(
                f"inputs must have the same dtype, but {first} is {first.dtype} and {rank} is "
                f"{rank.dtype}.\nCast them with F.cast."
            )
        pairs = enumerate(zip(first.shape, rank.shape, strict=False))
        unequal = [size for i, (a, b) in pairs if i != free_axis and a != b for size in (a, b)]
        if unequal or len(rank.shape) != len(first.shape):
            apart = "" if free_axis is None else f" apart from axis {free_axis}"
            raise ShapeError(
                f"inputs must have the same shape{apart}, but {first} is {show(first.shape)} and "
                f"{rank} is {show(rank.shape)}.{rebind_advice(*unequal)}"
            )
