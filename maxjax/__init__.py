"""The functional tensor API of MAX, on JAX."""

from maxjax import driver, engine, errors, functional, graph
from maxjax.dtype import DType
from maxjax.engine import InferenceSession
from maxjax.errors import MaxjaxError
from maxjax.graph import BufferType, DeviceRef, Dim, Graph, TensorType
from maxjax.tensor import Tensor

__version__ = "0.1.0"

__all__ = [
    "BufferType",
    "DType",
    "DeviceRef",
    "Dim",
    "Graph",
    "InferenceSession",
    "MaxjaxError",
    "Tensor",
    "TensorType",
    "driver",
    "engine",
    "errors",
    "functional",
    "graph",
]
