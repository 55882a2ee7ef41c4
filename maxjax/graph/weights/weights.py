"""`Weights` and `WeightData`, at MAX's import path."""

from maxjax._graph.weight_data import WeightData, Weights, WeightsAdapter

__all__ = ["WeightData", "Weights", "WeightsAdapter"]
