"""The attention of Llama and its relatives, on one device or divided among several."""

import functools
from collections.abc import Callable, Iterable, Sequence

from maxjax._graph.sharding import _compute_shard_range
from maxjax._graph.value import TensorValue
from maxjax._graph.weight import ShardingStrategy, Weight
from maxjax._types.device import DeviceLike, DeviceRef
from maxjax.dtype import DType, DTypeLike
from maxjax.errors import ArgumentError
from maxjax.graph import ops
from maxjax.graph.nn._left_out import LeftOut
from maxjax.graph.nn._paged import LayerCache
from maxjax.graph.nn._parts import (
    check_no_quant_config,
    check_one_each,
    device_list,
    devices_to_shard,
    shard_of,
    value_on,
)
from maxjax.graph.nn.attention._attending import Attending
from maxjax.graph.nn.comm import Allreduce
from maxjax.graph.nn.kv_cache import KVCacheParams, PagedCacheValues
from maxjax.graph.nn.layer import Module, Shardable
from maxjax.graph.nn.linear import Linear
from maxjax.graph.nn.rotary_embedding import RotaryEmbedding

__all__ = [
    "AttentionWithRope",
    "GGUFQAttentionWithRope",
    "GPTQAttentionWithRope",
    "TensorParallelAttentionWithRope",
    "num_heads_for_device",
]


def num_heads_for_device(*, num_heads: int, device_idx: int, num_devices: int) -> int:
    """Returns a device's share of the heads. The first devices take one more, if need be."""
    start, end = _compute_shard_range(num_heads, device_idx, num_devices)
    return end - start


def _own_heads(weight: Weight, i: int, n: int, heads: Sequence[int], width: int) -> TensorValue:
    """Returns a device's rows of a stacked weight, whose sections have these counts of heads."""
    sections = ops.split(weight, [count * width for count in heads])
    ranges = (_compute_shard_range(count, i, n) for count in heads)
    return ops.concat(
        [x[start * width : end * width] for x, (start, end) in zip(sections, ranges, strict=True)]
    )


class AttentionWithRope(Attending, Module, Shardable):
    """Causal attention of a ragged batch, whose keys and values it adds to a paged cache.

    Args:
        kv_params: Its `head_dim` is that of the heads.
        devices: The weights are on the first, by default the CPU.
        dtype: That of the weights, which may be narrower than the input's.
        linear_cls: Makes `q_proj`, `k_proj`, `v_proj` and `o_proj`, which never has a bias.
        stacked_qkv: One weight, `qkv_proj.weight`, takes the place of the first three.
        scale: Of the scores, by default `1 / sqrt(head_dim)`.
        clip_qkv: Holds the queries, the keys and the values within plus or minus this.
        use_qk_norm: Normalize each head before its rotation, by `q_norm.weight` or `k_norm.weight`.
    """

    _sharding_strategy: ShardingStrategy | None = None
    quant_config = None

    def __init__(
        self,
        *,
        rope: RotaryEmbedding,
        sharding_strategy: ShardingStrategy | None = None,
        num_attention_heads: int,
        num_key_value_heads: int,
        hidden_size: int,
        kv_params: KVCacheParams,
        devices: Sequence[DeviceLike] | None = None,
        dtype: DTypeLike = DType.float32,
        linear_cls: Callable[..., Linear] = Linear,
        stacked_qkv: bool = False,
        scale: float | None = None,
        has_bias: bool = False,
        quant_config: None = None,
        clip_qkv: float | None = None,
        use_qk_norm: bool = False,
        rms_norm_eps: float = 1e-6,
    ) -> None:
        check_no_quant_config(quant_config)
        options = scale, has_bias, stacked_qkv, clip_qkv, use_qk_norm, rms_norm_eps
        queries, keys = self._set_up(
            rope, num_attention_heads, num_key_value_heads, hidden_size, kv_params, *options
        )
        self.devices = device_list(self, devices or [DeviceRef.CPU()])
        self.dtype, self.linear_cls, device = DType(dtype), linear_cls, self.devices[0]
        linear = functools.partial(linear_cls, dtype=dtype, device=device, quant_config=None)
        if stacked_qkv:
            shape = queries + 2 * keys, hidden_size
            self.qkv_proj = Weight("qkv_proj.weight", dtype, shape, device)
        else:
            self.q_proj = linear(in_dim=hidden_size, out_dim=queries, has_bias=has_bias)
            self.k_proj = linear(in_dim=hidden_size, out_dim=keys, has_bias=has_bias)
            self.v_proj = linear(in_dim=hidden_size, out_dim=keys, has_bias=has_bias)
        self.o_proj = linear(in_dim=queries, out_dim=hidden_size)
        if use_qk_norm:
            self.q_norm_weight = Weight("q_norm.weight", dtype, [kv_params.head_dim], device)
            self.k_norm_weight = Weight("k_norm.weight", dtype, [kv_params.head_dim], device)
        if sharding_strategy is not None:
            self.sharding_strategy = sharding_strategy

    @property
    def wqkv(self) -> TensorValue:
        """The weights of the queries, the keys and the values, joined along their rows."""
        if self.stacked_qkv:
            return value_on(self.devices[0], self.qkv_proj)
        return self._joined([self.q_proj.weight, self.k_proj.weight, self.v_proj.weight])

    @property
    def wqkv_bias(self) -> TensorValue | None:
        """Their biases, joined likewise, or None."""
        if not self.has_bias:
            return None
        return self._joined([self.q_proj.bias, self.k_proj.bias, self.v_proj.bias])

    def _joined(self, weights: Iterable[Weight | None]) -> TensorValue:
        return ops.concat([value_on(self.devices[0], weight) for weight in weights])

    def __call__(
        self,
        layer_idx: TensorValue,
        x: TensorValue,
        kv_collection: PagedCacheValues,
        freqs_cis: TensorValue,
        input_row_offsets: TensorValue,
    ) -> TensorValue:
        """Takes and returns `[tokens, hidden_size]`."""
        cache = LayerCache(kv_collection, layer_idx, input_row_offsets)
        return self.o_proj(self._attend(self, x, cache, freqs_cis))

    def _members(self) -> dict[str, Linear | Weight]:
        names = ["qkv_proj"] if self.stacked_qkv else ["q_proj", "k_proj", "v_proj"]
        names += ["o_proj", *["q_norm_weight", "k_norm_weight"] * self.use_qk_norm]
        return {name: getattr(self, name) for name in names}

    @property
    def sharding_strategy(self) -> ShardingStrategy | None:
        """`replicate`, or `tensor_parallel`, after which the shards' results are to be summed."""
        return self._sharding_strategy

    @sharding_strategy.setter
    def sharding_strategy(self, strategy: ShardingStrategy) -> None:
        owner, n, width = type(self).__name__, strategy.num_devices, self.kv_params.head_dim
        divided: dict[str, ShardingStrategy] = {}
        if strategy.is_tensor_parallel:
            if (key_heads := self.num_key_value_heads) % n:
                raise ArgumentError(f"{owner}: {n} devices do not divide {key_heads} key heads.")
            heads = self.n_heads, key_heads, key_heads
            divided = dict.fromkeys(["q_proj", "k_proj", "v_proj"], ShardingStrategy.rowwise(n))
            stacked = functools.partial(_own_heads, heads=heads, width=width)
            divided["qkv_proj"] = ShardingStrategy(n, stacked)
            divided["o_proj"] = ShardingStrategy.head_aware_columnwise(n, self.n_heads, width)
        elif not strategy.is_replicate:
            raise ArgumentError(f"{owner} can only be sharded by replicate or tensor_parallel.")
        self._sharding_strategy = strategy
        for name, member in self._members().items():
            member.sharding_strategy = divided.get(name, ShardingStrategy.replicate(n))

    def shard(self, devices: Iterable[DeviceLike]) -> list["AttentionWithRope"]:
        """Returns a layer for each device, with its share of the heads."""
        refs, strategy = devices_to_shard(self, devices), self.sharding_strategy
        n = strategy.num_devices if strategy and strategy.is_tensor_parallel else 1
        heads = {"n_heads": self.n_heads // n, "num_key_value_heads": self.num_key_value_heads // n}
        parts = {name: member.shard(refs) for name, member in self._members().items()}
        return [
            shard_of(self, device, **heads, **{name: parts[name][i] for name in parts})
            for i, device in enumerate(refs)
        ]


class TensorParallelAttentionWithRope(AttentionWithRope):
    """An `AttentionWithRope` that divides its heads among `devices`, and sums their results.

    Attributes:
        list_of_attentions: The layer of each device.
    """

    def __init__(
        self,
        *,
        rope: RotaryEmbedding,
        num_attention_heads: int,
        num_key_value_heads: int,
        hidden_size: int,
        kv_params: KVCacheParams,
        devices: Sequence[DeviceLike] | None = None,
        dtype: DTypeLike = DType.float32,
        linear_cls: Callable[..., Linear] = Linear,
        stacked_qkv: bool = False,
        scale: float | None = None,
        has_bias: bool = False,
        quant_config: None = None,
        clip_qkv: float | None = None,
        use_qk_norm: bool = False,
        rms_norm_eps: float = 1e-6,
    ) -> None:
        super().__init__(
            rope=rope,
            num_attention_heads=num_attention_heads,
            num_key_value_heads=num_key_value_heads,
            hidden_size=hidden_size,
            kv_params=kv_params,
            devices=devices,
            dtype=dtype,
            linear_cls=linear_cls,
            stacked_qkv=stacked_qkv,
            scale=scale,
            has_bias=has_bias,
            quant_config=quant_config,
            clip_qkv=clip_qkv,
            use_qk_norm=use_qk_norm,
            rms_norm_eps=rms_norm_eps,
        )
        self.sharding_strategy = ShardingStrategy.tensor_parallel(len(self.devices))
        self.list_of_attentions = self.shard(self.devices)
        self.allreduce = Allreduce(len(self.devices))

    def shard(self, devices: Iterable[DeviceLike]) -> list[AttentionWithRope]:  # type: ignore[override]
        """Returns a plain `AttentionWithRope` for each device."""
        shards = super().shard(devices)
        for shard in shards:
            shard.__class__ = AttentionWithRope
        return shards

    def __call__(  # type: ignore[override]
        self,
        layer_idx: TensorValue,
        x: Sequence[TensorValue],
        signal_buffers: object,
        kv_collections: Sequence[PagedCacheValues],
        freqs_cis: Sequence[TensorValue],
        input_row_offsets: Sequence[TensorValue],
    ) -> list[TensorValue]:
        """Takes a list with an item for each device, and returns the whole result on each."""
        check_one_each(self, self.devices, x=x, kv_collections=kv_collections)
        check_one_each(self, self.devices, freqs_cis=freqs_cis, input_row_offsets=input_row_offsets)
        parts = [
            layer(layer_idx, x[i], kv_collections[i], freqs_cis[i], input_row_offsets[i])
            for i, layer in enumerate(self.list_of_attentions)
        ]
        return self.allreduce(parts, signal_buffers)


class GPTQAttentionWithRope(LeftOut):
    """Left out: it raises when it is called."""

    _advice = "Use AttentionWithRope, with float weights."


class GGUFQAttentionWithRope(LeftOut):
    """Left out: it raises when it is called."""

    _advice = "Use AttentionWithRope with float weights, or read the file with maxjax.models.load."
