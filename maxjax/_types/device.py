"""Devices, references to them, and how both map to JAX's."""

from __future__ import annotations

import enum
import functools
import operator
import os
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeAlias

import jax

from maxjax._types.device_backends import check_backends
from maxjax.errors import DeviceError, UsageError


class DeviceKind(enum.StrEnum):
    """A CPU or a GPU."""

    CPU = "cpu"
    GPU = "gpu"


# In a dry run, the described card that each of some devices is taken for.
stand_ins: ContextVar[Mapping[DeviceRef, jax.Device] | None] = ContextVar("stand_ins", default=None)


@functools.cache
def _local_devices(kind: str) -> list[jax.Device]:
    check_backends()
    try:
        return jax.local_devices(backend=kind)
    except RuntimeError:  # JAX has no such backend
        return []


@dataclass(frozen=True, init=False, repr=False)
class DeviceRef:
    """Names a device, which need not exist until a graph is loaded.

    Example:
        >>> from maxjax.graph import DeviceRef
        >>> DeviceRef.GPU(1)
        gpu:1
    """

    device_type: DeviceKind
    id: int

    def __init__(self, device_type: DeviceKind | str, id: int = 0) -> None:
        if device_type not in tuple(DeviceKind):
            raise DeviceError(f"a device type is 'cpu' or 'gpu', got {device_type!r}.")
        object.__setattr__(self, "device_type", DeviceKind(device_type))
        object.__setattr__(self, "id", max(operator.index(id), 0))

    @staticmethod
    def CPU(id: int = 0) -> DeviceRef:
        """Names one of JAX's CPU devices."""
        return DeviceRef(DeviceKind.CPU, id)

    @staticmethod
    def GPU(id: int = 0) -> DeviceRef:
        return DeviceRef(DeviceKind.GPU, id)

    @staticmethod
    def from_device(device: DeviceLike) -> DeviceRef:
        """Names a `Device` or a `jax.Device`. A `DeviceRef` comes back as it is."""
        if isinstance(device, DeviceRef):
            return device
        if isinstance(device, Device):
            return device._ref
        if isinstance(device, jax.Device):
            return _name_jax_device(device)
        advice = "Use CPU() or Accelerator() from maxjax.driver."
        if hasattr(device, "dtype") or "dtype" in type(device).__name__.lower():
            advice = "For a tensor's device use .device, and to change a dtype, .cast(dtype)."
        raise UsageError(
            f"a device must be a Device, a DeviceRef or a jax.Device, got {device!r}.\n{advice}"
        )

    def to_device(self) -> Device:
        """Returns the device, which must exist."""
        return _device_named(self.device_type, self.id)

    def __hash__(self) -> int:
        return self.id

    def is_cpu(self) -> bool:
        return self.device_type is DeviceKind.CPU

    def is_gpu(self) -> bool:
        return self.device_type is DeviceKind.GPU

    def __repr__(self) -> str:
        return f"{self.device_type}:{self.id}"


@functools.cache
def _name_jax_device(device: jax.Device) -> DeviceRef:
    local = _local_devices(device.platform)
    if device not in local:
        raise DeviceError(f"{device} belongs to another process.")
    return DeviceRef(device.platform, local.index(device))


def jax_device(device: DeviceLike) -> jax.Device:
    """Returns JAX's device for a name, or says how to get one."""
    ref = DeviceRef.from_device(device)
    if (cards := stand_ins.get()) and ref in cards:
        return cards[ref]
    present = _local_devices(ref.device_type.value)
    if ref.id >= len(present):
        if ref.is_gpu():
            advice = "A GPU needs the cuda12 or cuda13 extra, and a driver."
        elif present:
            advice = f"Set JAX_NUM_CPU_DEVICES={ref.id + 1} or more before JAX starts."
        else:
            advice = "Add cpu to JAX_PLATFORMS, as in JAX_PLATFORMS=cuda,cpu."
        raise DeviceError(
            f"there is no device {ref}: JAX sees {len(present)} of that kind.\n{advice}"
        )
    return present[ref.id]


def is_gpu(device: DeviceRef) -> bool:
    """Whether what is traced now for a device will be compiled for a GPU."""
    return device.is_gpu() or device in (stand_ins.get() or ())


def device_of(array: object) -> DeviceRef | None:
    """Returns where an array is: its first device if sharded, None for a tracer or NumPy's."""
    sharding = getattr(array, "sharding", None)
    if sharding is None or isinstance(array, jax.core.Tracer):
        return None
    return _first_device(sharding)


@functools.lru_cache(maxsize=256)
def _first_device(sharding: jax.sharding.Sharding) -> DeviceRef:
    return _name_jax_device(min(sharding.addressable_devices, key=operator.attrgetter("id")))


class Device:
    """A device that exists. Devices compare and hash by value."""

    def __init__(self, ref: DeviceRef) -> None:
        jax_device(ref)
        self._ref = ref

    @property
    def label(self) -> str:
        """`"cpu"` or `"gpu"`."""
        return self._ref.device_type.value

    @property
    def id(self) -> int:
        """The position among this process's devices of the same kind."""
        return self._ref.id

    @property
    def is_host(self) -> bool:
        """Whether this is a CPU."""
        return self._ref.is_cpu()

    @property
    def api(self) -> str:
        """`"cpu"` or `"cuda"`."""
        return "cpu" if self.is_host else "cuda"

    @property
    def stats(self) -> dict[str, int]:
        """`free_memory` and `total_memory`, in bytes. For a GPU they are of JAX's share."""
        if used := jax_device(self).memory_stats():
            total = used["bytes_limit"]
            return {"free_memory": total - used["bytes_in_use"], "total_memory": total}
        page, pages = os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_PHYS_PAGES")
        free = os.sysconf("SC_AVPHYS_PAGES") if "SC_AVPHYS_PAGES" in os.sysconf_names else pages
        return {"free_memory": page * free, "total_memory": page * pages}

    def synchronize(self) -> None:
        """Waits for the work that has been sent to this device."""
        device = jax_device(self)
        for array in jax.live_arrays(self.label):
            if not array.is_deleted() and device in array.devices():
                array.block_until_ready()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and self._ref == other._ref

    def __hash__(self) -> int:
        return hash(self._ref)

    def __repr__(self) -> str:
        return f"Device(type={self.label},id={self.id})"


class CPU(Device):
    """One of JAX's CPU devices; `JAX_NUM_CPU_DEVICES` sets how many there are."""

    def __init__(self, id: int = -1) -> None:
        super().__init__(DeviceRef.CPU(id))


class Accelerator(Device):
    """A GPU."""

    def __init__(self, id: int = -1) -> None:
        super().__init__(DeviceRef.GPU(id))


@functools.cache
def _device_named(kind: DeviceKind, id: int) -> Device:
    return CPU(id) if kind is DeviceKind.CPU else Accelerator(id)


DeviceLike: TypeAlias = Device | DeviceRef | jax.Device


def accelerator_count() -> int:
    """Returns the number of GPUs that this process can use."""
    cards = stand_ins.get()
    return len(set(cards.values())) if cards else len(_local_devices("gpu"))


def accelerator_api() -> str:
    """Returns `"cuda"`, or `"cpu"` if there is no GPU."""
    return "cuda" if accelerator_count() else "cpu"


def accelerator_architecture_name() -> str:
    """Returns the first GPU's architecture, such as `"sm_90"`, or `"cpu"` if there is none."""
    if not accelerator_count():
        return "cpu"
    return "sm_" + jax_device(DeviceRef.GPU()).compute_capability.replace(".", "")
