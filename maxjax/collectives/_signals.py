"""`Signals`: the scratch buffers that programs written for MAX hand to collectives."""

from collections.abc import Iterable

from maxjax._types.device import DeviceLike, DeviceRef
from maxjax._types.tensor_type import BufferType
from maxjax.collectives._ranks import check_devices
from maxjax.driver import Buffer
from maxjax.dtype import DType
from maxjax.errors import UsageError


class Signals:
    """One signal buffer per device, CPU or GPU. XLA never uses them, so they are tiny.

    Example:
        >>> from maxjax.collectives import Signals
        >>> signals = Signals([DeviceRef.CPU(0), DeviceRef.CPU(1)])
        >>> [type.device for type in signals.input_types()], len(signals.buffers())
        ([cpu:0, cpu:1], 2)
    """

    NUM_BYTES = 16

    def __init__(self, devices: Iterable[DeviceLike]) -> None:
        if not isinstance(devices, Iterable):
            raise UsageError("devices must be a list, even of one device.")
        self.devices = [DeviceRef.from_device(device) for device in devices]
        check_devices(self.devices, "devices")

    def input_types(self) -> list[BufferType]:
        """Returns the types to add to a graph's inputs."""
        return [BufferType(DType.uint8, [self.NUM_BYTES], device) for device in self.devices]

    def buffers(self) -> list[Buffer]:
        """Returns the buffers to run that graph with."""
        return [Buffer.zeros([self.NUM_BYTES], DType.uint8, device) for device in self.devices]
