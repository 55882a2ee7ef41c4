"""A decoder whose layers are divided among devices. Each device has the whole hidden state."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeAlias, runtime_checkable

from maxjax._graph.value import BufferValue, TensorValue
from maxjax._graph.weight import ShardingStrategy
from maxjax._types.device import DeviceLike, DeviceRef
from maxjax.errors import ArgumentError
from maxjax.graph import ops
from maxjax.graph.nn._parts import check_one_each, device_list
from maxjax.graph.nn.comm import Allreduce
from maxjax.graph.nn.kv_cache import KVCacheParams, PagedCacheValues
from maxjax.graph.nn.layer import LayerList, Module, Shardable
from maxjax.graph.nn.rotary_embedding import RotaryEmbedding
from maxjax.graph.nn.transformer.transformer import (
    Outputs,
    ReturnHiddenStates,
    ReturnLogits,
    layer_index,
)

__all__ = [
    "DistributedLogitsPostprocessMixin",
    "DistributedTransformer",
    "DistributedTransformerBlock",
    "ReturnHiddenStates",
    "ReturnLogits",
    "ShardableCallable",
    "forward_sharded_layers",
]

_Values: TypeAlias = Sequence[TensorValue]
_OnEachDevice: TypeAlias = Callable[..., _Values]


@runtime_checkable
class ShardableCallable(Shardable, Protocol):
    """A layer of one value that can be divided among devices."""

    def __call__(self, x: TensorValue) -> TensorValue: ...


def forward_sharded_layers(
    layers: Sequence[Callable[[TensorValue], TensorValue]], xs: Sequence[TensorValue]
) -> list[TensorValue]:
    """Returns the result of each layer on its own value."""
    if len(layers) != len(xs):
        raise ArgumentError(f"{len(layers)} layers need as many values, got {len(xs)}.")
    return [layer(x) for layer, x in zip(layers, xs, strict=True)]


def _shards(
    layer: ShardableCallable, strategy: Callable[[int], ShardingStrategy], devices: list[DeviceRef]
) -> list[ShardableCallable]:
    layer.sharding_strategy = strategy(len(devices))
    return list(layer.shard(devices))


def _sums(xs: _Values, changes: _Values) -> list[TensorValue]:
    return [x + change for x, change in zip(xs, changes, strict=True)]


class DistributedLogitsPostprocessMixin(Outputs):
    """As `LogitsPostprocessMixin`, for a model that has `norm_shards` and a `ColumnParallelLinear`.

    The results are on the first device.
    """

    norm_shards: Sequence[Callable[[TensorValue], TensorValue]]
    lm_head: _OnEachDevice

    def _postprocess_logits(
        self,
        h: _Values,
        input_row_offsets: _Values,
        return_n_logits: TensorValue,
        signal_buffers: object,
    ) -> tuple[TensorValue, ...]:
        def head(rows: _Values) -> TensorValue:
            return self.lm_head(rows, signal_buffers)[0]

        return self._outputs(h, input_row_offsets, return_n_logits, self.norm_shards, head)


class DistributedTransformerBlock(Module):
    """A `TransformerBlock` that divides its MLP among devices, and gives each the norms.

    Args:
        attention: It sums its own parts, as `TensorParallelAttentionWithRope` does.
    """

    def __init__(
        self,
        attention: _OnEachDevice,
        mlp: ShardableCallable,
        attention_norm: ShardableCallable,
        mlp_norm: ShardableCallable,
        devices: Sequence[DeviceLike],
    ) -> None:
        self.self_attn, self.mlp = attention, mlp
        self.input_layernorm, self.post_attention_layernorm = attention_norm, mlp_norm
        self.devices = refs = device_list(self, devices)
        self.mlp_shards = _shards(mlp, ShardingStrategy.tensor_parallel, refs)
        self.input_layernorm_shards = _shards(attention_norm, ShardingStrategy.replicate, refs)
        self.post_attention_layernorm_shards = _shards(mlp_norm, ShardingStrategy.replicate, refs)
        self.allreduce = Allreduce(len(refs))

    def __call__(
        self,
        layer_idx: TensorValue,
        xs: _Values,
        signal_buffers: object,
        kv_blocks: Sequence[BufferValue],
        kv_cache_lengths: _Values,
        kv_lookup_table: _Values,
        kv_max_lengths: _Values,
        kv_dispatch_metadata: _Values,
        freqs_cis: _Values,
        input_row_offsets: _Values,
    ) -> list[TensorValue]:
        """Takes lists with an item for each device, but for `layer_idx`, and returns one."""
        fields = kv_blocks, kv_cache_lengths, kv_lookup_table, kv_max_lengths, kv_dispatch_metadata
        caches = [
            PagedCacheValues(blocks, lengths, table, most, None, last)  # type: ignore[arg-type]
            for blocks, lengths, table, most, last in zip(*fields, strict=True)
        ]
        normed = forward_sharded_layers(self.input_layernorm_shards, xs)
        batch = caches, freqs_cis, input_row_offsets
        xs = _sums(xs, self.self_attn(layer_idx, normed, signal_buffers, *batch))
        normed = forward_sharded_layers(self.post_attention_layernorm_shards, xs)
        parts = forward_sharded_layers(self.mlp_shards, normed)
        return _sums(xs, self.allreduce(parts, signal_buffers))


class DistributedTransformer(DistributedLogitsPostprocessMixin, Module):
    """A `Transformer` on several devices, which compiles to one program.

    Args:
        layers: Each is called as a `DistributedTransformerBlock` is.
        output: A `ColumnParallelLinear`.
        embedding: A `VocabParallelEmbedding`.
        use_subgraphs: With `subgraph_layer_groups`, ignored: equal layers are traced once anyway.
    """

    def __init__(
        self,
        dim: int,
        n_heads: int,
        layers: Iterable[_OnEachDevice],
        norm: ShardableCallable,
        output: _OnEachDevice,
        embedding: _OnEachDevice,
        kv_params: KVCacheParams,
        devices: Sequence[DeviceLike],
        rope: RotaryEmbedding,
        return_logits: ReturnLogits = ReturnLogits.LAST_TOKEN,
        use_subgraphs: bool = False,
        subgraph_layer_groups: Sequence[Sequence[int]] | None = None,
        logits_scaling: float = 1.0,
    ) -> None:
        self.dim, self.n_heads, self.layers = dim, n_heads, LayerList(layers)
        self.norm, self.lm_head, self.embed_tokens = norm, output, embedding
        self.kv_params, self.devices, self.rope = kv_params, device_list(self, devices), rope
        self.norm_shards = _shards(norm, ShardingStrategy.replicate, self.devices)
        self.return_logits, self.logits_scaling = return_logits, logits_scaling
        self.use_subgraphs, self.subgraph_layer_groups = use_subgraphs, subgraph_layer_groups

    def __call__(
        self,
        tokens: TensorValue,
        signal_buffers: object,
        kv_collections: Sequence[PagedCacheValues],
        return_n_logits: TensorValue,
        input_row_offsets: TensorValue,
    ) -> tuple[TensorValue, ...]:
        """Takes one value each of tokens and offsets, and a cache for each device."""
        check_one_each(self, self.devices, kv_collections=kv_collections)
        metadata = [own.dispatch_metadata.tensor for own in kv_collections if own.dispatch_metadata]
        if len(metadata) != len(kv_collections):
            raise ArgumentError("each of kv_collections needs its dispatch_metadata.")
        caches = [*map(list, zip(*kv_collections, strict=True)), metadata]
        h = self.embed_tokens(tokens, signal_buffers)
        tables = [self.rope.freqs_cis.to(device) for device in self.devices]
        offsets = [input_row_offsets.to(self.devices[0])]
        if len(self.devices) > 1:
            offsets = ops.distributed_broadcast(offsets[0], self.devices)
        for index, layer in enumerate(self.layers):
            h = layer(layer_index(index), h, signal_buffers, *caches, tables, offsets)
        return self._postprocess_logits(h, offsets, return_n_logits, signal_buffers)
