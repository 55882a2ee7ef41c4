"""The layers that build graphs: MAX's `max.nn`. They hold `Weight`s, which have no data."""

from maxjax.graph.nn.attention import AttentionWithRope, TensorParallelAttentionWithRope
from maxjax.graph.nn.clamp import clamp
from maxjax.graph.nn.comm import Allreduce, Signals
from maxjax.graph.nn.conv import Conv1D, Conv2d, Conv3D
from maxjax.graph.nn.conv_transpose import ConvTranspose1d, WeightNormConvTranspose1d
from maxjax.graph.nn.embedding import Embedding, VocabParallelEmbedding
from maxjax.graph.nn.identity import Identity
from maxjax.graph.nn.kv_cache import KVCacheInputs, KVCacheParams, PagedCacheValues
from maxjax.graph.nn.layer import Layer, LayerList, Module, Shardable
from maxjax.graph.nn.linear import MLP, ColumnParallelLinear, Linear
from maxjax.graph.nn.moe import MoE, MoEGate
from maxjax.graph.nn.norm import ConstantLayerNorm, GroupNorm, LayerNorm, RMSNorm
from maxjax.graph.nn.rotary_embedding import (
    LinearScalingParams,
    Llama3RopeScalingParams,
    Llama3RotaryEmbedding,
    LongRoPERotaryEmbedding,
    LongRoPEScalingParams,
    RotaryEmbedding,
    YarnRotaryEmbedding,
    YarnScalingParams,
)
from maxjax.graph.nn.sequential import Sequential
from maxjax.graph.nn.transformer import (
    DistributedTransformer,
    DistributedTransformerBlock,
    ReturnHiddenStates,
    ReturnLogits,
    Transformer,
    TransformerBlock,
)

__all__ = [
    "MLP",
    "Allreduce",
    "AttentionWithRope",
    "ColumnParallelLinear",
    "ConstantLayerNorm",
    "Conv1D",
    "Conv2d",
    "Conv3D",
    "ConvTranspose1d",
    "DistributedTransformer",
    "DistributedTransformerBlock",
    "Embedding",
    "GroupNorm",
    "Identity",
    "KVCacheInputs",
    "KVCacheParams",
    "Layer",
    "LayerList",
    "LayerNorm",
    "Linear",
    "LinearScalingParams",
    "Llama3RopeScalingParams",
    "Llama3RotaryEmbedding",
    "LongRoPERotaryEmbedding",
    "LongRoPEScalingParams",
    "MoE",
    "MoEGate",
    "Module",
    "PagedCacheValues",
    "RMSNorm",
    "ReturnHiddenStates",
    "ReturnLogits",
    "RotaryEmbedding",
    "Sequential",
    "Shardable",
    "Signals",
    "TensorParallelAttentionWithRope",
    "Transformer",
    "TransformerBlock",
    "VocabParallelEmbedding",
    "WeightNormConvTranspose1d",
    "YarnRotaryEmbedding",
    "YarnScalingParams",
    "clamp",
]
