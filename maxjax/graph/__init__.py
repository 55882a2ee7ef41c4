"""Graphs, their values and their types. `maxjax.graph.ops` has the ops on values."""

from maxjax._graph.graph import Graph
from maxjax._graph.value import BufferValue, BufferValueLike, TensorValue, TensorValueLike, Value
from maxjax._graph.weight import ShardingStrategy, Weight
from maxjax.graph import _moved, ops  # noqa: F401  (so that `graph.ops` is always there)
from maxjax.graph.dim import AlgebraicDim, Dim, DimLike, StaticDim, SymbolicDim
from maxjax.graph.shape import Shape, ShapeLike
from maxjax.graph.type import (
    BufferType,
    ConvInputLayout,
    DeviceKind,
    DeviceRef,
    FilterLayout,
    TensorType,
    Type,
)

__all__ = [
    "AlgebraicDim",
    "BufferType",
    "BufferValue",
    "BufferValueLike",
    "ConvInputLayout",
    "DeviceKind",
    "DeviceRef",
    "Dim",
    "DimLike",
    "FilterLayout",
    "Graph",
    "Shape",
    "ShapeLike",
    "ShardingStrategy",
    "StaticDim",
    "SymbolicDim",
    "TensorType",
    "TensorValue",
    "TensorValueLike",
    "Type",
    "Value",
    "Weight",
]
