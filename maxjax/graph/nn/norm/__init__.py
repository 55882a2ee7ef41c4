"""The normalization layers. Each returns its input's dtype, on its input's device."""

from maxjax.graph.nn.norm.group_norm import GroupNorm
from maxjax.graph.nn.norm.layer_norm import ConstantLayerNorm, LayerNorm
from maxjax.graph.nn.norm.rms_norm import RMSNorm

__all__ = ["ConstantLayerNorm", "GroupNorm", "LayerNorm", "RMSNorm"]
