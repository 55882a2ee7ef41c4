"""The values of a graph, at MAX's import path."""

from maxjax._graph.value import (
    BufferValue,
    BufferValueLike,
    HasTensorValue,
    TensorValue,
    TensorValueLike,
    Value,
)

__all__ = [
    "BufferValue",
    "BufferValueLike",
    "HasTensorValue",
    "TensorValue",
    "TensorValueLike",
    "Value",
]
