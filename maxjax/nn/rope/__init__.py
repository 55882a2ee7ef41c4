"""Rotary position embeddings: the layers, and the tables that they take."""

from maxjax.nn.rope import rope, scaling, yarn
from maxjax.nn.rope.rope import RotaryEmbedding, TransposedRotaryEmbedding

__all__ = ["RotaryEmbedding", "TransposedRotaryEmbedding", "rope", "scaling", "yarn"]
