"""Checkpoints: safetensors and GGUF files, read a tensor at a time."""

from maxjax._graph.weight_data import WeightData, Weights, WeightsAdapter
from maxjax.graph.weights.format import WeightsFormat, weights_format
from maxjax.graph.weights.load import load_weights
from maxjax.graph.weights.load_gguf import GGUFWeights
from maxjax.graph.weights.load_safetensors import SafetensorWeights

__all__ = [
    "GGUFWeights",
    "SafetensorWeights",
    "WeightData",
    "Weights",
    "WeightsAdapter",
    "WeightsFormat",
    "load_weights",
    "weights_format",
]
