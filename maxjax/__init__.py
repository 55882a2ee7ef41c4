"""The functional tensor API of MAX, on JAX."""

from maxjax import custom, driver, engine, errors, functional, graph, nn, random
from maxjax._dry_run import DryRun, dry_run
from maxjax.dtype import DType
from maxjax.engine import InferenceSession
from maxjax.errors import MaxjaxError
from maxjax.graph import BufferType, DeviceRef, Dim, Graph, TensorType
from maxjax.nn._compiled import compile, load
from maxjax.tensor import Tensor

__version__ = "0.1.0"

__all__ = [
    "BufferType",
    "DType",
    "DeviceRef",
    "Dim",
    "DryRun",
    "Graph",
    "InferenceSession",
    "MaxjaxError",
    "Tensor",
    "TensorType",
    "compile",
    "custom",
    "driver",
    "dry_run",
    "engine",
    "errors",
    "functional",
    "graph",
    "load",
    "nn",
    "random",
]
