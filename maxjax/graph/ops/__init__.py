"""The ops of `F`, giving `TensorValue`s, and those that only a graph has."""

import sys as _sys
from typing import TYPE_CHECKING, Any

from maxjax import functional as _functional
from maxjax._graph.value import TensorValue, TensorValueLike
from maxjax._graph.value import on_values as _on_values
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
from maxjax.graph.ops._paths import offer_submodules as _offer_submodules
from maxjax.ops.printing import print_tensor as print
from maxjax.ops.resizing import InterpolationMode

__all__ = [
    "InterpolationMode",
    "TensorValue",
    "TensorValueLike",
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
_offer_submodules(_sys.modules[__name__])

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
