"""The kernels of `graph.nn.kernels`, taking and giving Tensors."""

from maxjax import functional as F
from maxjax.graph.nn import kernels

__all__ = [
    "flash_attention_ragged",
    "fused_qk_ragged_rope",
    "fused_qkv_ragged_matmul",
    "grouped_matmul_ragged",
    "moe_create_indices",
    "rms_norm_key_cache",
]

flash_attention_ragged = F.functional(kernels.flash_attention_ragged)
fused_qk_ragged_rope = F.functional(kernels.fused_qk_ragged_rope)
fused_qkv_ragged_matmul = F.functional(kernels.fused_qkv_ragged_matmul)
grouped_matmul_ragged = F.functional(kernels.grouped_matmul_ragged)
moe_create_indices = F.functional(kernels.moe_create_indices)
rms_norm_key_cache = F.functional(kernels.rms_norm_key_cache)
