"""What the layers share: naming their weights, placing values, and making shards."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Self, TypeVar, cast, overload

from maxjax import functional as F
from maxjax._graph.sharding import _compute_shard_range
from maxjax._graph.value import TensorValue, TensorValueLike, on_values
from maxjax._graph.weight import ShardingStrategy, Weight
from maxjax._types.device import DeviceLike, DeviceRef
from maxjax.errors import ArgumentError, UnsupportedError, UsageError
from maxjax.graph.nn.layer import Module, Shardable

_M = TypeVar("_M", bound=Module)


def named(layer_name: str | None, name: str) -> str:
    return f"{layer_name}.{name}" if layer_name else name


@overload
def value_on(device: DeviceLike, x: None) -> None: ...
@overload
def value_on(device: DeviceLike, x: TensorValueLike) -> TensorValue: ...
def value_on(device: DeviceLike, x: TensorValueLike | None) -> TensorValue | None:
    """Returns a value or a weight on a device, and None for None."""
    return None if x is None else on_values(F.transfer_to)(x, device)


def as_input(x: object) -> TensorValue:
    """Returns a value, or raises if `x` cannot be one."""
    return x if isinstance(x, TensorValue) else TensorValue(cast(TensorValueLike, x))


def across_devices(
    collective: Callable[..., object], parts: Iterable[TensorValue], *args: object
) -> list[TensorValue]:
    """Applies a collective, unless there is only one device.

    On one device there is nothing to exchange, and a collective would cut the program.
    """
    parts = list(parts)
    return parts if len(parts) == 1 else on_values(collective)(parts, *args)


def device_list(layer: object, devices: Iterable[DeviceLike]) -> list[DeviceRef]:
    if not isinstance(devices, Iterable):
        raise UsageError(f"{type(layer).__name__}: devices must be a list, even of one device.")
    if not (refs := list(map(DeviceRef.from_device, devices))):
        raise ArgumentError(f"{type(layer).__name__} needs at least one device.")
    return refs


def check_one_each(layer: object, devices: Sequence[DeviceRef], **lists: object) -> None:
    """Checks that each of some arguments is a list with an item for each device."""
    for argument, items in lists.items():
        if not isinstance(items, Sequence) or len(items) != len(devices):
            raise ArgumentError(
                f"{type(layer).__name__}: {argument} must be a list of {len(devices)}, with an "
                "item for each device."
            )


def check_no_quant_config(quant_config: object) -> None:
    if quant_config is not None:
        raise UnsupportedError("quant_config is not supported.\nUse a quantization_encoding.")


def devices_to_shard(layer: Shardable, devices: Iterable[DeviceLike]) -> list[DeviceRef]:
    if layer.sharding_strategy is None:
        raise ArgumentError(
            f"{type(layer).__name__} has no sharding strategy.\nSet its sharding_strategy first."
        )
    return device_list(layer, devices)


def shard_of(layer: _M, device: DeviceRef, **members: object) -> _M:
    """Returns a copy of a layer for one device, with other weights or children."""
    shard = copy.copy(layer)
    places = {"device": device, "devices": [device]}
    vars(shard).update({x: places[x] for x in places if x in vars(layer)}, _shard_of=layer)
    for name, member in members.items():
        if name in vars(shard):
            delattr(shard, name)
        setattr(shard, name, member)
    return shard


def equal_parts(n: int, axis: int, sections: int = 1, unit: int = 1) -> ShardingStrategy:
    """Divides each section of an axis in whole units. Zeros go before the parts that are short.

    Devices share a program only if their parts are equal.
    """
    return ShardingStrategy(n, partial(_equal_part, axis=axis, sections=sections, unit=unit))


def _equal_part(weight: Weight, i: int, n: int, axis: int, sections: int, unit: int) -> TensorValue:
    def between(start: int, stop: int) -> TensorValue:
        return weight[*[slice(None)] * axis, start * unit : stop * unit]

    units, pieces = int(weight.shape[axis]) // sections // unit, []
    for first in range(0, sections * units, units):
        start, stop = (first + bound for bound in _compute_shard_range(units, i, n))
        if units % n:
            pieces.append(zeros_in_place_of(between(stop - math.ceil(units / n), start)))
        pieces.append(between(start, stop))
    return on_values(F.concat)(pieces, axis) if len(pieces) > 1 else pieces[0]


def zeros_in_place_of(weight: TensorValue) -> TensorValue:
    """They depend on the weight, so they reach their device at load, and not in each run."""
    return on_values(F.where)(False, weight, 0)


class Replicable(Module, Shardable):
    """A layer of which each device can have a whole copy."""

    _sharding_strategy: ShardingStrategy | None = None

    def _own_weights(self) -> dict[str, Weight]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Weight)}

    @property
    def sharding_strategy(self) -> ShardingStrategy | None:
        """None at first. It can be set only to `replicate`."""
        return self._sharding_strategy

    @sharding_strategy.setter
    def sharding_strategy(self, strategy: ShardingStrategy) -> None:
        if not strategy.is_replicate:
            raise ArgumentError(f"{type(self).__name__} can only be sharded by replicate.")
        self._sharding_strategy = strategy
        for weight in self._own_weights().values():
            weight.sharding_strategy = strategy

    def shard(self, devices: Iterable[DeviceLike]) -> list[Self]:
        """Returns a copy of the layer for each device."""
        refs = devices_to_shard(self, devices)
        parts = {name: weight.shard(refs) for name, weight in self._own_weights().items()}
        return [
            shard_of(self, device, **{name: parts[name][i] for name in parts})
            for i, device in enumerate(refs)
        ]
