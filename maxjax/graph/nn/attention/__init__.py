"""Attention with rotary positions, on a paged cache."""

from maxjax.graph.nn.attention.attention_with_rope import (
    AttentionWithRope,
    GGUFQAttentionWithRope,
    GPTQAttentionWithRope,
    TensorParallelAttentionWithRope,
    num_heads_for_device,
)
from maxjax.graph.nn.attention.mask_config import MHAMaskVariant

__all__ = [
    "AttentionWithRope",
    "GGUFQAttentionWithRope",
    "GPTQAttentionWithRope",
    "MHAMaskVariant",
    "TensorParallelAttentionWithRope",
    "num_heads_for_device",
]
