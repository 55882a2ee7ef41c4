"""What the mixtures of experts share: the gate, the shared experts, and the weighted sum."""

import abc
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from maxjax._graph.value import TensorValue
from maxjax._graph.weight import ShardingStrategy
from maxjax._types.device import DeviceLike
from maxjax.dtype import DType, DTypeLike
from maxjax.errors import ArgumentError
from maxjax.graph import ops
from maxjax.graph.nn._paged import checked
from maxjax.graph.nn._parts import check_no_quant_config, device_list
from maxjax.graph.nn.layer import Module, Shardable
from maxjax.graph.nn.linear import MLP
from maxjax.nn._checks import check_axis_size, count

if TYPE_CHECKING:
    from maxjax.graph.nn.moe.moe import MoEGate


class Mixture(Module, Shardable):
    """A subclass holds the experts' weights, and says how they are applied and divided."""

    _sharding_strategy: ShardingStrategy | None = None
    quant_config = None
    shared_experts: MLP

    def _set_up(
        self,
        devices: Sequence[DeviceLike],
        hidden_dim: int,
        num_experts: int,
        num_experts_per_token: int,
        moe_dim: int,
        gate_cls: Callable[..., "MoEGate"],
        dtype: DTypeLike,
        has_shared_experts: bool,
        shared_experts_dim: int,
        apply_router_weight_first: bool,
        quant_config: None,
    ) -> None:
        check_no_quant_config(quant_config)
        self.devices, self.dtype, self.gate_cls = device_list(self, devices), DType(dtype), gate_cls
        self.hidden_dim, self.moe_dim = hidden_dim, moe_dim
        self.num_experts = count(self, "num_experts", num_experts, least=1)
        self.num_experts_per_token = num_experts_per_token
        self.has_shared_experts, self.shared_experts_dim = has_shared_experts, shared_experts_dim
        self.apply_router_weight_first = apply_router_weight_first
        if has_shared_experts:
            count(self, "shared_experts_dim", shared_experts_dim, least=1)
        self.gate = gate_cls(
            devices=self.devices,
            hidden_dim=hidden_dim,
            num_experts=num_experts,
            num_experts_per_token=num_experts_per_token,
            dtype=DType.bfloat16,
        )

    def _new_mlp(self, mlp_cls: Callable[..., MLP], width: int) -> MLP:
        return mlp_cls(
            dtype=self.dtype,
            quantization_encoding=None,
            hidden_dim=self.hidden_dim,
            feed_forward_length=width,
            devices=self.devices,
            quant_config=None,
        )

    @abc.abstractmethod
    def _apply_experts(self, rows: TensorValue, chosen: TensorValue) -> TensorValue:
        """Takes `[tokens, 1 or k, hidden]` and `[tokens, k]`, and gives `[tokens, k, hidden]`."""

    @abc.abstractmethod
    def _divide_experts(self, strategy: ShardingStrategy) -> None:
        """Sets the strategies of the experts' weights."""

    def __call__(self, x: TensorValue) -> TensorValue:
        """Takes and returns `[tokens, hidden_dim]`."""
        x = checked("x", x, 2)
        check_axis_size(self, x, -1, self.hidden_dim, "hidden_dim")
        chosen, shares = (y.unsqueeze(1) if y.rank == 1 else y for y in self.gate(x))
        rows, shares = x.unsqueeze(1), shares.unsqueeze(2)
        if self.apply_router_weight_first:
            results = self._apply_experts((rows * shares).cast(x.dtype), chosen)
        else:
            results = self._apply_experts(rows, chosen) * shares
        mixed = ops.sum(results, 1, keepdims=False).cast(x.dtype)
        return mixed + self.shared_experts(x) if self.has_shared_experts else mixed

    @property
    def sharding_strategy(self) -> ShardingStrategy | None:
        """Only `tensor_parallel`, which divides each expert. The caller sums the shards."""
        return self._sharding_strategy

    @sharding_strategy.setter
    def sharding_strategy(self, strategy: ShardingStrategy) -> None:
        if not strategy.is_tensor_parallel:
            raise ArgumentError(f"{type(self).__name__} can only be sharded by tensor_parallel.")
        self._divide_experts(strategy)
        self._sharding_strategy = strategy
        self.gate.sharding_strategy = ShardingStrategy.replicate(strategy.num_devices)
        if self.has_shared_experts:
            self.shared_experts.sharding_strategy = strategy

    def _widths_of_shard(self, i: int) -> tuple[int, int]:
        """Returns a shard's `moe_dim` and `shared_experts_dim`."""
        n = self.sharding_strategy.num_devices if self.sharding_strategy else 1
        return len(range(i, self.moe_dim, n)), len(range(i, self.shared_experts_dim, n))
