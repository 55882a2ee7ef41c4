"""The sum over devices, as a layer."""

import functools
from collections.abc import Iterable

from maxjax._graph.value import TensorValue
from maxjax._types.device import CPU, Accelerator, Device, accelerator_count
from maxjax.collectives import Signals, allreduce_sum
from maxjax.graph.nn._parts import across_devices
from maxjax.graph.nn.layer import Module
from maxjax.nn._checks import count

__all__ = ["Allreduce", "Signals"]


class Allreduce(Module):
    """Takes a value on each device, and returns their sum on each."""

    def __init__(self, num_accelerators: int) -> None:
        self._count = count(self, "num_accelerators", num_accelerators, least=1)

    @functools.cached_property
    def devices(self) -> list[Device]:
        """The first GPUs, or the first CPU devices if there is no GPU."""
        return list(map(Accelerator if accelerator_count() else CPU, range(self._count)))

    def __call__(
        self, inputs: Iterable[TensorValue], signal_buffers: object = None
    ) -> list[TensorValue]:
        return across_devices(allreduce_sum, inputs, signal_buffers)
