"""The ways to divide a weight among devices."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from maxjax._graph.value import TensorValue, on_values
from maxjax._kit.shapes import check_axis
from maxjax.errors import ArgumentError, ShapeError, UnsupportedError
from maxjax.ops.joining import concat

if TYPE_CHECKING:
    from maxjax._graph.weight import Weight


@dataclass(frozen=True)
class ShardingStrategy:
    """Says which part of a weight each device gets. Of `n` parts, the first are one longer.

    Args:
        shard: A function of the weight, a device's position and `num_devices`, that gives the part.

    Example:
        >>> from maxjax.graph import Graph, ShardingStrategy, Weight
        >>> weight = Weight("w", DType.float32, [5, 4], DeviceRef.CPU())
        >>> weight.sharding_strategy = ShardingStrategy.rowwise(2)
        >>> with Graph("parts"):
        ...     print(*(part.shape for part in weight.shard([DeviceRef.CPU(0), DeviceRef.CPU(1)])))
        [3, 4] [2, 4]
    """

    num_devices: int
    shard: Callable[[Weight, int, int], TensorValue]

    def __post_init__(self) -> None:
        if operator.index(self.num_devices) < 1:
            raise ArgumentError(f"num_devices must be 1 or more, got {self.num_devices}.")

    def __call__(self, weight: Weight, i: int) -> TensorValue:
        """Returns part `i` of a weight, on the weight's own device."""
        return self.shard(weight, i, self.num_devices)

    @staticmethod
    def replicate(num_devices: int) -> ShardingStrategy:
        """Gives each device the whole."""
        return ShardingStrategy(num_devices, _whole)

    @staticmethod
    def rowwise(num_devices: int) -> ShardingStrategy:
        """Divides axis 0."""
        return ShardingStrategy(num_devices, _rows)

    @staticmethod
    def columnwise(num_devices: int) -> ShardingStrategy:
        """Divides axis 1."""
        return ShardingStrategy(num_devices, _columns)

    @staticmethod
    def axiswise(axis: int, num_devices: int) -> ShardingStrategy:
        """Divides any axis."""
        return ShardingStrategy(num_devices, partial(_along, axis=axis))

    @staticmethod
    def head_aware_columnwise(num_devices: int, num_heads: int, head_dim: int) -> ShardingStrategy:
        """Divides axis 1 between whole heads, also where the columns are packed or quantized."""
        return ShardingStrategy(num_devices, partial(_heads, heads=num_heads, width=head_dim))

    @staticmethod
    def stacked_qkv(num_devices: int, num_heads: int, head_dim: int) -> ShardingStrategy:
        """Gives each device the rows of its heads from each third of axis 0."""
        return ShardingStrategy(num_devices, partial(_thirds, heads=num_heads, width=head_dim))

    @staticmethod
    def gate_up(num_devices: int, axis: int = 2) -> ShardingStrategy:
        """Gives each device its part of each half of an axis."""
        return ShardingStrategy(num_devices, partial(_halves, axis=axis))

    @staticmethod
    def tensor_parallel(num_devices: int) -> ShardingStrategy:
        """Asks a layer to divide its own weights as suits them."""
        return ShardingStrategy(num_devices, _tensor_parallel)

    @staticmethod
    def expert_parallel(num_devices: int) -> ShardingStrategy:
        """Asks a layer to deal out its experts."""
        return ShardingStrategy(num_devices, _expert_parallel)

    def _uses(self, function: Callable[..., object]) -> bool:
        return getattr(self.shard, "func", self.shard) is function

    @property
    def _divides_rows(self) -> bool:
        axis = getattr(self.shard, "keywords", {}).get("axis")
        return self.is_rowwise or self.is_stacked_qkv or axis == 0

    @property
    def is_replicate(self) -> bool:
        return self._uses(_whole)

    @property
    def is_rowwise(self) -> bool:
        return self._uses(_rows)

    @property
    def is_colwise(self) -> bool:
        return self._uses(_columns)

    @property
    def is_head_aware_colwise(self) -> bool:
        return self._uses(_heads)

    @property
    def is_stacked_qkv(self) -> bool:
        return self._uses(_thirds)

    @property
    def is_gate_up(self) -> bool:
        return self._uses(_halves)

    @property
    def is_tensor_parallel(self) -> bool:
        return self._uses(_tensor_parallel)

    @property
    def is_expert_parallel(self) -> bool:
        return self._uses(_expert_parallel)


def _compute_shard_range(shard_dim: int, shard_idx: int, num_devices: int) -> tuple[int, int]:
    """Returns where a part of a size starts and ends. MAX's models import it by this name."""
    if not 0 <= (i := shard_idx) < num_devices:
        raise ArgumentError(f"there is no part {i} of {num_devices}.")
    each, longer = divmod(int(shard_dim), num_devices)
    return i * each + min(i, longer), (i + 1) * each + min(i + 1, longer)


def _from_sections(
    weight: Weight, i: int, n: int, axis: int, sections: int = 1, unit: int = 1
) -> TensorValue:
    """Joins part `i` of each equal section of an axis. Parts are made of whole units."""
    axis = check_axis(axis, weight.rank)
    size = int(weight.shape[axis]) // sections
    start, stop = (unit * bound for bound in _compute_shard_range(size // unit, i, n))
    before = [slice(None)] * axis
    parts = [weight[*before, k * size + start : k * size + stop] for k in range(sections)]
    return on_values(concat)(parts, axis) if sections > 1 else parts[0]


def _whole(weight: Weight, i: int, n: int) -> TensorValue:
    return weight


def _along(weight: Weight, i: int, n: int, axis: int) -> TensorValue:
    return _from_sections(weight, i, n, axis)


def _rows(weight: Weight, i: int, n: int) -> TensorValue:
    return _from_sections(weight, i, n, 0)


def _columns(weight: Weight, i: int, n: int) -> TensorValue:
    return _from_sections(weight, i, n, 1)


def _heads(weight: Weight, i: int, n: int, heads: int, width: int) -> TensorValue:
    columns, total = int(weight.shape[check_axis(1, weight.rank)]), heads * width
    is_packed = 2 * columns == total or getattr(weight, "quantization_encoding", None) is not None
    if columns != total and not is_packed:
        raise ShapeError(f"{weight!r} must have {heads} heads of {width} columns, got {columns}.")
    start, stop = (head * columns // heads for head in _compute_shard_range(heads, i, n))
    return weight[:, start:stop]


def _thirds(weight: Weight, i: int, n: int, heads: int, width: int) -> TensorValue:
    if weight.shape[:1] != [3 * heads * width]:
        raise ShapeError(f"{weight!r} must have 3 * {heads} heads of {width} rows.")
    return _from_sections(weight, i, n, 0, sections=3, unit=width)


def _halves(weight: Weight, i: int, n: int, axis: int) -> TensorValue:
    if int(weight.shape[check_axis(axis, weight.rank)]) % 2:
        raise ShapeError(f"axis {axis} of {weight!r} must be even: a gate half and an up half.")
    return _from_sections(weight, i, n, axis, sections=2)


def _tensor_parallel(weight: Weight, i: int, n: int) -> TensorValue:
    raise UnsupportedError("tensor_parallel is for a layer, not a weight.\nUse rowwise, say.")


def _expert_parallel(weight: Weight, i: int, n: int) -> TensorValue:
    raise UnsupportedError("expert_parallel is for a layer, not a weight.\nUse rowwise, say.")
