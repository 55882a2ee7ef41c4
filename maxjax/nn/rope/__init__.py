"""Rotary position embeddings: the layers, and the tables that they take."""

from maxjax.nn.rope import rope, yarn
from maxjax.nn.rope.rope import RotaryEmbedding, TransposedRotaryEmbedding

__all__ = ["RotaryEmbedding", "TransposedRotaryEmbedding", "rope", "yarn"]
