"""Modules and layers."""

from maxjax.nn import comm, conv, embedding, linear, module, norm, rope, sequential
from maxjax.nn.conv import Conv2d
from maxjax.nn.embedding import Embedding
from maxjax.nn.linear import Linear
from maxjax.nn.module import CompiledModule, Module, module_dataclass
from maxjax.nn.norm import GemmaRMSNorm, GroupNorm, LayerNorm, RMSNorm
from maxjax.nn.rope import RotaryEmbedding, TransposedRotaryEmbedding
from maxjax.nn.sequential import ModuleList, Sequential

__all__ = [
    "CompiledModule",
    "Conv2d",
    "Embedding",
    "GemmaRMSNorm",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "Module",
    "ModuleList",
    "RMSNorm",
    "RotaryEmbedding",
    "Sequential",
    "TransposedRotaryEmbedding",
    "comm",
    "conv",
    "embedding",
    "linear",
    "module",
    "module_dataclass",
    "norm",
    "rope",
    "sequential",
]
