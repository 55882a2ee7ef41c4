"""The fully connected layers."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from maxjax import functional as F
from maxjax._graph.value import TensorValue, TensorValueLike, on_values
from maxjax._graph.weight import ShardingStrategy, Weight, _Shard
from maxjax._types.device import DeviceLike, DeviceRef
from maxjax._types.dim import DimLike
from maxjax._types.quantization import EncodingLike
from maxjax.dtype import DType, DTypeLike
from maxjax.errors import ArgumentError, UnsupportedError
from maxjax.graph.nn._left_out import LeftOut
from maxjax.graph.nn._parts import (
    across_devices,
    as_input,
    check_no_quant_config,
    check_one_each,
    device_list,
    devices_to_shard,
    equal_parts,
    named,
    shard_of,
    value_on,
    zeros_in_place_of,
)
from maxjax.graph.nn.activation import activation_function_from_name
from maxjax.graph.nn.layer import Module, Shardable
from maxjax.nn._checks import check_axis_size
from maxjax.nn._functions import times_transpose

__all__ = ["MLP", "ColumnParallelLinear", "GPTQLinear", "Linear"]


def _divides_columns(strategy: ShardingStrategy) -> bool:
    axis = getattr(strategy.shard, "keywords", {}).get("axis")  # of axiswise or gate_up
    return strategy.is_colwise or strategy.is_head_aware_colwise or axis in (1, -1)


def _part_of_bias(
    bias: Weight, i: int, n: int, weight: Weight, strategy: ShardingStrategy
) -> TensorValue:
    """Returns a shard's part of the bias.

    For any strategy, a user's own too: the shape of the weight's part shows what it divides.
    """
    rows, columns = strategy(weight, i).shape
    if columns == weight.shape[1]:
        # As a column, the bias has the weight's axes, however the strategy counts them.
        column = bias.unsqueeze(1)
        return bias if rows == weight.shape[0] else strategy(column, i).squeeze(1)
    if rows != weight.shape[0]:
        raise UnsupportedError(
            "Linear: a bias cannot follow a strategy that divides both rows and columns.\n"
            "Leave it out, and add it once the parts are summed."
        )
    return bias if i == 0 else zeros_in_place_of(bias)


class Linear(Module, Shardable):
    """Computes `x @ weight.T + bias`, on the device of `x`.

    Args:
        dtype: That of the weights, and so uint8 with a `quantization_encoding`.
        quant_config: Only None: float8 and float4 scales are not supported.
        name: Goes before the weights' names, with a dot.
        clip_weight: Holds `weight` within plus or minus this.
        is_sharding: Make no weights, because the caller assigns them.

    Attributes:
        weight: `[out_dim, in_dim]`. If it is quantized, loading changes that to count bytes.
        bias: `[out_dim]`, in float32 beside a quantized weight; or None.
    """

    bias: Weight | None = None
    _zeros: Weight | None = None  # in place of a bias that another shard has, to do the same work
    clip_weight: float | None = None
    weight_scale = input_scale = quant_config = None

    def __init__(
        self,
        in_dim: DimLike,
        out_dim: DimLike,
        dtype: DTypeLike,
        device: DeviceLike,
        has_bias: bool = False,
        quantization_encoding: EncodingLike | None = None,
        quant_config: None = None,
        name: str | None = None,
        clip_weight: float | None = None,
        is_sharding: bool = False,
    ) -> None:
        check_no_quant_config(quant_config)
        self.device = DeviceRef.from_device(device)
        self.clip_weight = clip_weight
        if is_sharding:
            return
        shape = out_dim, in_dim
        self.weight = Weight(named(name, "weight"), dtype, shape, device, quantization_encoding)
        if has_bias:
            dtype = dtype if quantization_encoding is None else DType.float32
            self.bias = Weight(named(name, "bias"), dtype, [out_dim], device)

    def __call__(self, x: TensorValueLike) -> TensorValue:
        x, encoding = as_input(x), getattr(self.weight, "quantization_encoding", None)
        weight = value_on(x.device, self.weight)
        if encoding is None:
            check_axis_size(self, x, -1, weight.shape[-1], "in_dim")
        if self.clip_weight:
            if encoding is not None:
                raise ArgumentError("Linear: clip_weight cannot apply to a quantized weight.")
            weight = on_values(F.clamp)(weight, -self.clip_weight, self.clip_weight)
        product = on_values(times_transpose)(x, weight, encoding)
        if (bias := value_on(x.device, self.bias or self._zeros)) is None:
            return product
        return product + (bias if encoding is None else bias.cast(product.dtype))

    @property
    def sharding_strategy(self) -> ShardingStrategy | None:
        """That of `weight`. The bias is divided as the rows are, if they are."""
        return self.weight.sharding_strategy

    @sharding_strategy.setter
    def sharding_strategy(self, strategy: ShardingStrategy) -> None:
        self.weight.sharding_strategy = strategy
        if self.bias is None:
            return
        if strategy.is_replicate or _divides_columns(strategy):
            strategy = ShardingStrategy.replicate(strategy.num_devices)
        elif not strategy._divides_rows:
            part = functools.partial(_part_of_bias, weight=self.weight, strategy=strategy)
            strategy = ShardingStrategy(strategy.num_devices, part)
        self.bias.sharding_strategy = strategy

    def shard(self, devices: Iterable[DeviceLike]) -> list[Self]:
        """Returns a layer for each device. If they divide the columns, only the first has a bias.

        Their results are then to be summed.
        """
        refs, strategy = devices_to_shard(self, devices), self.sharding_strategy
        biases: list[Weight | None] = [None] * len(refs)
        zeros = biases.copy()
        if strategy and self.bias is not None:
            holders = 1 if _divides_columns(strategy) else len(refs)
            biases[:holders] = self.bias.shard(refs[:holders])
            blank = ShardingStrategy(len(refs), lambda bias, i, n: zeros_in_place_of(bias))
            for i in range(holders, len(refs)):
                zeros[i] = _Shard(self.bias, blank, i, refs[i])
        return [
            shard_of(self, refs[i], weight=weight, bias=biases[i], _zeros=zeros[i])
            for i, weight in enumerate(self.weight.shard(refs))
        ]


def _equal_shards(layer: Linear, axis: int, devices: Sequence[DeviceRef]) -> list[Linear]:
    """Returns shards of one shape, to compute with in place of those that the layer shows."""
    shown = layer.sharding_strategy
    assert shown is not None
    layer.sharding_strategy = equal_parts(len(devices), axis)
    shards = layer.shard(devices)
    layer.sharding_strategy = shown
    return shards


class ColumnParallelLinear(Linear):
    """A `Linear` whose outputs are divided among devices, and then gathered on each.

    Args:
        tied_weight: Another layer's weight, to use in place of its own.
        **kwargs: Those of `Linear`.

    Attributes:
        distributed_linear_layers: The `Linear` of each device.
    """

    def __init__(
        self,
        in_dim: DimLike,
        out_dim: DimLike,
        dtype: DTypeLike,
        devices: Sequence[DeviceLike],
        tied_weight: Weight | None = None,
        **kwargs: Any,
    ) -> None:
        self.devices = device_list(self, devices)
        self.num_devices = len(self.devices)
        super().__init__(in_dim, out_dim, dtype, self.devices[0], **kwargs)
        if tied_weight is not None:
            if self.bias is not None:
                raise ArgumentError("ColumnParallelLinear: a tied weight cannot have a bias.")
            self.set_shared_weight("weight", tied_weight)
        self.sharding_strategy = ShardingStrategy.rowwise(self.num_devices)
        self.distributed_linear_layers = self.shard(self.devices)
        is_uneven = int(self.weight.shape[0]) % self.num_devices
        self._equal_parts = _equal_shards(self, 0, self.devices) if is_uneven else []

    def shard(self, devices: Iterable[DeviceLike]) -> list[Linear]:  # type: ignore[override]
        """Returns a plain `Linear` for each device."""
        shards: list[Linear] = list(super().shard(devices))
        for shard in shards:
            shard.__class__ = Linear
        return shards

    def __call__(  # type: ignore[override]
        self, x: Sequence[TensorValue], signal_buffers: object = None
    ) -> list[TensorValue]:
        """Takes a value on each device, and returns the whole result on each."""
        check_one_each(self, self.devices, x=x)
        layers = self._equal_parts or self.distributed_linear_layers
        parts = [layer(own) for layer, own in zip(layers, x, strict=True)]
        wholes = across_devices(F.allgather, parts, signal_buffers, -1)
        return list(map(self._without_padding, wholes)) if self._equal_parts else wholes

    def _without_padding(self, joined: TensorValue) -> TensorValue:
        n, rows = self.num_devices, int(self.weight.shape[0])
        size = math.ceil(rows / n)
        kept = (
            joined[..., i * size + (i >= rows % n) : (i + 1) * size] for i in range(min(n, rows))
        )
        return on_values(F.concat)(list(kept), -1)


class GPTQLinear(LeftOut):
    """Left out: it raises when it is called."""


def _can_be_evened(weight: Weight, n: int) -> bool:
    """Quantized blocks cannot take a unit more, and a single unit would seem not to be divided."""
    units = int(weight.shape[0])
    return units % n > 0 and units > 1 and weight.dtype.is_float()


class MLP(Module, Shardable):
    """Computes `down_proj(activation(gate_proj(x)) * up_proj(x))`.

    Args:
        devices: The three layers are on the first.
        linear_cls: Makes each of them, from the keywords of `Linear`.
        activation_function: A name for `activation_function_from_name`.
        is_sharding: Make no layers, because the caller assigns them.
    """

    _equal_parts: Sequence[Linear]
    _sharding_strategy: ShardingStrategy | None = None

    def __init__(
        self,
        dtype: DTypeLike,
        quantization_encoding: EncodingLike | None,
        hidden_dim: int,
        feed_forward_length: int,
        devices: Sequence[DeviceLike],
        linear_cls: Callable[..., Linear] = Linear,
        has_bias: bool = False,
        activation_function: str = "silu",
        quant_config: None = None,
        is_sharding: bool = False,
    ) -> None:
        self.devices = device_list(self, devices)
        self.num_devices = len(self.devices)
        self.hidden_dim, self.feed_forward_length = hidden_dim, feed_forward_length
        self.quantization_encoding, self.quant_config = quantization_encoding, quant_config
        self.activation_function = activation_function_from_name(activation_function)

        def linear(in_dim: int, out_dim: int) -> Linear:
            return linear_cls(
                in_dim=in_dim,
                out_dim=out_dim,
                dtype=dtype,
                device=self.devices[0],
                quantization_encoding=quantization_encoding,
                has_bias=has_bias,
                quant_config=quant_config,
            )

        if not is_sharding:
            self.gate_proj = linear(hidden_dim, feed_forward_length)
            self.down_proj = linear(feed_forward_length, hidden_dim)
            self.up_proj = linear(hidden_dim, feed_forward_length)

    def __call__(self, x: TensorValueLike) -> TensorValue:
        gate, down, up = projections(self)
        return down(self.activation_function(gate(x)) * up(x))

    @property
    def sharding_strategy(self) -> ShardingStrategy | None:
        """`replicate`, or `tensor_parallel`, after which the shards' results are to be summed."""
        return self._sharding_strategy

    @sharding_strategy.setter
    def sharding_strategy(self, strategy: ShardingStrategy) -> None:
        widening = narrowing = strategy
        if strategy.is_tensor_parallel:
            widening = ShardingStrategy.rowwise(strategy.num_devices)
            narrowing = ShardingStrategy.columnwise(strategy.num_devices)
        elif not strategy.is_replicate:
            raise ArgumentError("MLP can only be sharded by replicate or tensor_parallel.")
        self._sharding_strategy = strategy
        self.gate_proj.sharding_strategy = self.up_proj.sharding_strategy = widening
        self.down_proj.sharding_strategy = narrowing

    def shard(self, devices: Iterable[DeviceLike]) -> list[Self]:
        """Returns an MLP for each device."""
        refs, layers = devices_to_shard(self, devices), projections(self)
        shards = [
            shard_of(self, device, gate_proj=gate, down_proj=down, up_proj=up)
            for device, gate, down, up in zip(refs, *(x.shard(refs) for x in layers), strict=True)
        ]
        is_divided = self.sharding_strategy == ShardingStrategy.tensor_parallel(len(refs))
        if is_divided and _can_be_evened(self.up_proj.weight, len(refs)):
            parts = map(_equal_shards, layers, (0, 1, 0), [refs] * 3)
            for shard, *own in zip(shards, *parts, strict=True):
                shard._equal_parts = own
        return shards


def projections(mlp: MLP) -> Sequence[Linear]:
    """Returns the gate, down and up layers to compute with. An uneven shard's are padded."""
    return vars(mlp).get("_equal_parts") or (mlp.gate_proj, mlp.down_proj, mlp.up_proj)
