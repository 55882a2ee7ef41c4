"""Devices as plain settings, and the functions that open them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from maxjax._types.device import Device, DeviceRef, _local_devices, accelerator_count


@dataclass(frozen=True)
class DeviceSpec:
    """Names a device in a program's settings. An `id` of -1 is the first.

    Example:
        >>> from maxjax.driver import DeviceSpec, load_devices
        >>> load_devices([DeviceSpec.cpu()])
        [Device(type=cpu,id=0)]
    """

    id: int
    device_type: str = "cpu"

    @staticmethod
    def cpu(id: int = -1) -> DeviceSpec:
        return DeviceSpec(id, "cpu")

    @staticmethod
    def accelerator(id: int = 0) -> DeviceSpec:
        return DeviceSpec(id, "gpu")


def load_devices(device_specs: Iterable[DeviceSpec]) -> list[Device]:
    """Returns the devices, which must exist."""
    return [DeviceRef(spec.device_type, spec.id).to_device() for spec in device_specs]


def scan_available_devices() -> list[DeviceSpec]:
    """Returns every GPU, or the CPU if there is none."""
    return [DeviceSpec.accelerator(id) for id in range(accelerator_count())] or [DeviceSpec.cpu()]


def devices_exist(devices: Iterable[DeviceSpec]) -> bool:
    """Returns whether `load_devices` would find them all."""
    refs = (DeviceRef(spec.device_type, spec.id) for spec in devices)
    return all(ref.id < len(_local_devices(ref.device_type.value)) for ref in refs)


def is_virtual_device_mode() -> bool:
    """Returns False: a graph is always compiled for devices that exist."""
    return False


def enable_all_peer_access() -> None:
    """Does nothing: XLA sets up what its collectives need."""
