"""Layer norm, at MAX's import path."""

from maxjax.nn._functions import layer_norm
from maxjax.nn.norm import LayerNorm

__all__ = ["LayerNorm", "layer_norm"]
