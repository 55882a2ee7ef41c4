"""The ops of `F`, giving `TensorValue`s, and those that only a graph has."""

from typing import TYPE_CHECKING, Any

from maxjax import functional as _functional
from maxjax.graph.ops import allreduce, complex, random, reducescatter
from maxjax.graph.ops._own import (
    buffer_create,
    buffer_load,
    call,
    max,
    min,
    shape_to_tensor,
    split,
    while_loop,
)
from maxjax.graph.value import on_values as _on_values
from maxjax.ops.printing import print_tensor as print
from maxjax.ops.resizing import InterpolationMode

__all__ = [
    "InterpolationMode",
    "allreduce",
    "buffer_create",
    "buffer_load",
    "call",
    "complex",
    "max",
    "min",
    "print",
    "random",
    "reducescatter",
    "shape_to_tensor",
    "split",
    "while_loop",
]

_NOT_OPS = {
    "CustomExtensionType",
    "Normalization",
    "from_jax",
    "functional",
    "in_graph_context",
    "lazy",
}
_SHARED = sorted(set(_functional.__all__) - set(__all__) - _NOT_OPS)
globals().update({name: _on_values(getattr(_functional, name)) for name in _SHARED})
__all__ += _SHARED

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
