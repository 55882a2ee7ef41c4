"""The gate, and a mixture whose experts each have weights of their own."""

from collections.abc import Callable, Iterable, Sequence
from typing import Self

from maxjax._graph.value import TensorValue
from maxjax._graph.weight import ShardingStrategy
from maxjax._types.device import DeviceLike
from maxjax.dtype import DType, DTypeLike
from maxjax.errors import ArgumentError, UnsupportedError
from maxjax.graph import ops
from maxjax.graph.nn._left_out import LeftOut
from maxjax.graph.nn._parts import device_list, devices_to_shard, shard_of, value_on
from maxjax.graph.nn.layer import LayerList, Module, Shardable
from maxjax.graph.nn.linear import MLP, Linear, projections
from maxjax.graph.nn.moe._mixing import Mixture

__all__ = ["MoE", "MoEGate", "MoEQuantized"]


class MoEGate(Module, Shardable):
    """Chooses each token's experts by the scores of `gate_score`. Models override its call.

    Args:
        is_sharding: Make no `gate_score`, because the caller assigns it.
    """

    _sharding_strategy: ShardingStrategy | None = None

    def __init__(
        self,
        devices: Sequence[DeviceLike],
        hidden_dim: int,
        num_experts: int,
        num_experts_per_token: int,
        dtype: DTypeLike,
        is_sharding: bool = False,
        linear_cls: Callable[..., Linear] = Linear,
    ) -> None:
        if not 1 <= num_experts_per_token <= num_experts:
            raise ArgumentError(
                f"{type(self).__name__}: num_experts_per_token must be from 1 to {num_experts}, "
                f"got {num_experts_per_token}."
            )
        self.devices, self.dtype = device_list(self, devices), DType(dtype)
        self.hidden_dim, self.num_experts = hidden_dim, num_experts
        self.num_experts_per_token = num_experts_per_token
        if not is_sharding:
            self.gate_score = linear_cls(
                in_dim=hidden_dim, out_dim=num_experts, dtype=dtype, device=self.devices[0]
            )

    def __call__(self, hidden_state: TensorValue) -> tuple[TensorValue, TensorValue]:
        """Returns the best experts, and then their scores as they are. Each is `[tokens, k]`."""
        scores, chosen = ops.top_k(self.gate_score(hidden_state), self.num_experts_per_token)
        return chosen, scores

    @property
    def sharding_strategy(self) -> ShardingStrategy | None:
        """None at first. It can be set only to `replicate`."""
        return self._sharding_strategy

    @sharding_strategy.setter
    def sharding_strategy(self, strategy: ShardingStrategy) -> None:
        if not strategy.is_replicate:
            raise ArgumentError(f"{type(self).__name__} can only be sharded by replicate.")
        self._sharding_strategy = self.gate_score.sharding_strategy = strategy

    def shard(self, devices: Iterable[DeviceLike]) -> list[Self]:
        """Returns a copy of the gate for each device."""
        refs = devices_to_shard(self, devices)
        each = zip(refs, self.gate_score.shard(refs), strict=True)
        return [shard_of(self, device, gate_score=own) for device, own in each]


class MoE(Mixture):
    """Sums the results of each token's experts, weighted by the gate, and of any shared experts.

    Args:
        moe_dim: The width of each of `experts`, which are `MLP`s. Their weights are stacked.
        gate_cls: Makes `gate`, whose dtype is bfloat16 whatever the layer's.
        ep_size: Only 1: experts are not dealt out among devices.
        apply_router_weight_first: Weight the experts' inputs, and not their results.
        is_sharding: Make no experts, because the caller assigns them.
    """

    def __init__(
        self,
        devices: Sequence[DeviceLike],
        hidden_dim: int,
        num_experts: int,
        num_experts_per_token: int,
        moe_dim: int,
        gate_cls: Callable[..., MoEGate] = MoEGate,
        mlp_cls: Callable[..., MLP] = MLP,
        has_shared_experts: bool = False,
        shared_experts_dim: int = 0,
        ep_size: int = 1,
        dtype: DTypeLike = DType.bfloat16,
        apply_router_weight_first: bool = False,
        ep_batch_manager: None = None,
        quant_config: None = None,
        is_sharding: bool = False,
    ) -> None:
        if ep_size != 1 or ep_batch_manager is not None:
            raise UnsupportedError(
                "MoE: ep_size must be 1 and ep_batch_manager None.\nShard it by tensor_parallel."
            )
        sizes = hidden_dim, num_experts, num_experts_per_token, moe_dim
        options = has_shared_experts, shared_experts_dim, apply_router_weight_first, quant_config
        self._set_up(devices, *sizes, gate_cls, dtype, *options)
        self.mlp_cls, self.ep_size = mlp_cls, ep_size
        if not is_sharding:
            self.experts = LayerList(self._new_mlp(mlp_cls, moe_dim) for _ in range(num_experts))
            if has_shared_experts:
                self.shared_experts = self._new_mlp(mlp_cls, shared_experts_dim)

    def _apply_experts(self, rows: TensorValue, chosen: TensorValue) -> TensorValue:
        def times(layers: Sequence[Linear], x: TensorValue) -> TensorValue:
            stack = ops.stack([layer.weight for layer in layers])
            return ops.grouped_matmul(x, value_on(x.device, stack), chosen)

        gate, down, up = zip(*map(projections, self.experts), strict=True)
        return times(down, ops.silu(times(gate, rows)) * times(up, rows))

    def _divide_experts(self, strategy: ShardingStrategy) -> None:
        for expert in self.experts:
            expert.sharding_strategy = strategy

    def shard(self, devices: Iterable[DeviceLike]) -> list[Self]:
        """Returns a layer for each device, with its part of every expert."""
        refs = devices_to_shard(self, devices)
        experts = zip(*(expert.shard(refs) for expert in self.experts), strict=True)
        parts: dict[str, Sequence[Module]] = {
            "gate": self.gate.shard(refs),
            "experts": list(map(LayerList, experts)),
        }
        if self.has_shared_experts:
            parts["shared_experts"] = self.shared_experts.shard(refs)
        shards = []
        for i, device in enumerate(refs):
            shards.append(shard := shard_of(self, device, **{x: parts[x][i] for x in parts}))
            shard.moe_dim, shard.shared_experts_dim = self._widths_of_shard(i)
        return shards


class MoEQuantized(LeftOut):
    """Left out: it raises when it is called."""

    _advice = "Use MoE, with float weights."
