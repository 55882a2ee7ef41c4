"""Modules and layers."""

from maxjax.nn import (
    attention,
    comm,
    conv,
    dropout,
    embedding,
    init,
    linear,
    module,
    norm,
    rope,
    sequential,
)
from maxjax.nn._trainable import trainable
from maxjax.nn.attention import MultiheadAttention
from maxjax.nn.conv import Conv1d, Conv2d
from maxjax.nn.dropout import Dropout
from maxjax.nn.embedding import Embedding
from maxjax.nn.generation import generate
from maxjax.nn.kv_cache import CacheFullError, KVCache
from maxjax.nn.linear import Linear
from maxjax.nn.module import CompiledModule, Module, module_dataclass
from maxjax.nn.norm import BatchNorm, GemmaRMSNorm, GroupNorm, LayerNorm, RMSNorm
from maxjax.nn.quantization import quantize
from maxjax.nn.rope import RotaryEmbedding, TransposedRotaryEmbedding
from maxjax.nn.sequential import ModuleDict, ModuleList, Sequential

__all__ = [
    "BatchNorm",
    "CacheFullError",
    "CompiledModule",
    "Conv1d",
    "Conv2d",
    "Dropout",
    "Embedding",
    "GemmaRMSNorm",
    "GroupNorm",
    "KVCache",
    "LayerNorm",
    "Linear",
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "RMSNorm",
    "RotaryEmbedding",
    "Sequential",
    "TransposedRotaryEmbedding",
    "attention",
    "comm",
    "conv",
    "dropout",
    "embedding",
    "generate",
    "init",
    "linear",
    "module",
    "module_dataclass",
    "norm",
    "quantize",
    "rope",
    "sequential",
    "trainable",
]
