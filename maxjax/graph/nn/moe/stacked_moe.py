"""A mixture whose checkpoint holds the weights of all experts in one tensor."""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Self

from maxjax._graph.value import TensorValue
from maxjax._graph.weight import ShardingStrategy, Weight
from maxjax._types.device import DeviceLike, DeviceRef
from maxjax.dtype import DType, DTypeLike
from maxjax.graph import ops
from maxjax.graph.nn._parts import devices_to_shard, equal_parts, shard_of, value_on
from maxjax.graph.nn.linear import MLP
from maxjax.graph.nn.moe._mixing import Mixture
from maxjax.graph.nn.moe.moe import MoEGate

__all__ = ["GateUpFormat", "StackedMoE", "silu_activation"]


class GateUpFormat(enum.StrEnum):
    """Whether gate and up are the two halves of a weight, or its even and odd columns."""

    CONCATENATED = "concatenated"
    INTERLEAVED = "interleaved"


def silu_activation(gate: TensorValue, up: TensorValue) -> TensorValue:
    """Returns `silu(gate) * up`."""
    return ops.silu(gate) * up


def _equal_share(bias: Weight, i: int, n: int) -> TensorValue:
    return bias / n


class StackedMoE(Mixture):
    """As `MoE`, with the weights `experts.gate_up_proj` and `experts.down_proj`.

    Those are `[experts, hidden_dim, 2 * moe_dim]` and `[experts, moe_dim, hidden_dim]`.

    Args:
        activation_fn: Takes the results of the gate and up projections.
        has_bias: Add `experts.gate_up_proj_bias` and `experts.down_proj_bias`, a row to an expert.
        is_sharding: Make no weights and no shared experts, because the caller assigns them.
    """

    def __init__(
        self,
        devices: Sequence[DeviceLike],
        hidden_dim: int,
        num_experts: int,
        num_experts_per_token: int,
        moe_dim: int,
        gate_cls: Callable[..., MoEGate],
        dtype: DTypeLike = DType.bfloat16,
        gate_up_format: GateUpFormat = GateUpFormat.CONCATENATED,
        activation_fn: Callable[[TensorValue, TensorValue], TensorValue] = silu_activation,
        has_bias: bool = False,
        has_shared_experts: bool = False,
        shared_experts_dim: int = 0,
        quant_config: None = None,
        apply_router_weight_first: bool = False,
        is_sharding: bool = False,
    ) -> None:
        sizes = hidden_dim, num_experts, num_experts_per_token, moe_dim
        options = has_shared_experts, shared_experts_dim, apply_router_weight_first, quant_config
        self._set_up(devices, *sizes, gate_cls, dtype, *options)
        self.gate_up_format = GateUpFormat(gate_up_format)
        self.activation_fn, self.has_bias = activation_fn, has_bias
        if is_sharding:
            return

        def stack(name: str, *shape: int) -> Weight:
            return Weight(f"experts.{name}", dtype, [num_experts, *shape], self.devices[0])

        self._gate_up_weight = stack("gate_up_proj", hidden_dim, 2 * moe_dim)
        self._down_weight = stack("down_proj", moe_dim, hidden_dim)
        if has_bias:
            self._gate_up_bias = stack("gate_up_proj_bias", 2 * moe_dim)
            self._down_bias = stack("down_proj_bias", hidden_dim)
        if has_shared_experts:
            self.shared_experts = self._new_mlp(MLP, shared_experts_dim)

    def _apply_experts(self, rows: TensorValue, chosen: TensorValue) -> TensorValue:
        def affine(x: TensorValue, weight: Weight, bias: Weight | None) -> TensorValue:
            y = ops.grouped_matmul(x, value_on(x.device, weight).transpose(1, 2), chosen)
            return y if bias is None else y + ops.gather(value_on(x.device, bias), chosen, 0)

        first, second = (self._gate_up_bias, self._down_bias) if self.has_bias else (None, None)
        both = affine(rows, self._gate_up_weight, first)
        if self.gate_up_format is GateUpFormat.INTERLEAVED:
            gate, up = both[:, :, 0::2], both[:, :, 1::2]
        else:
            gate, up = ops.chunk(both, 2, -1)
        return affine(self.activation_fn(gate, up), self._down_weight, second)

    def _divide_experts(self, strategy: ShardingStrategy) -> None:
        n, is_interleaved = strategy.num_devices, self.gate_up_format is GateUpFormat.INTERLEAVED
        pairs = {"unit": 2} if is_interleaved else {"sections": 2}
        self._gate_up_weight.sharding_strategy = equal_parts(n, 2, **pairs)
        self._down_weight.sharding_strategy = equal_parts(n, 1)
        if self.has_bias:
            self._gate_up_bias.sharding_strategy = equal_parts(n, 1, **pairs)
            self._down_bias.sharding_strategy = ShardingStrategy(n, _equal_share)

    def _create_sharded_instance(
        self, device: DeviceRef, sharded_moe_dim: int, sharded_shared_dim: int
    ) -> Self:
        """Returns a device's layer, whose weights `shard` then assigns. Models may override it."""
        widths = {"moe_dim": sharded_moe_dim, "shared_experts_dim": sharded_shared_dim}
        return shard_of(self, device, gate=shard_of(self.gate, device), **widths)

    def shard(self, devices: Iterable[DeviceLike]) -> list[Self]:
        """Returns a layer for each device, with its part of every expert."""
        refs = devices_to_shard(self, devices)
        names = ["_gate_up_weight", "_down_weight"]
        names += ["_gate_up_bias", "_down_bias"] * self.has_bias
        names += ["shared_experts"] * self.has_shared_experts
        parts = {name: getattr(self, name).shard(refs) for name in names}
        shards = []
        for i, gate_score in enumerate(self.gate.gate_score.shard(refs)):
            shard = self._create_sharded_instance(refs[i], *self._widths_of_shard(i))
            shard.gate.gate_score = gate_score
            for name in names:
                setattr(shard, name, parts[name][i])
            shards.append(shard)
        return shards
