"""Graphs, their values and their types. `maxjax.graph.ops` has the ops on values."""

from maxjax.graph.dim import AlgebraicDim, Dim, DimLike, StaticDim, SymbolicDim
from maxjax.graph.graph import Graph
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
from maxjax.graph.value import BufferValue, BufferValueLike, TensorValue, TensorValueLike, Value
from maxjax.graph.weight import ShardingStrategy, Weight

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
