"""Reducing across devices. Calling the module itself is `F.allreduce`."""

import sys
from collections.abc import Iterable
from types import ModuleType

from maxjax import functional as F
from maxjax._graph.value import TensorValue, on_values
from maxjax._types.arrays import TensorLike

__all__ = ["sum"]

sum = on_values(F.allreduce_sum)


class _Callable(ModuleType):
    """MAX has a module under the name that `F` has a function under."""

    def __call__(self, inputs: Iterable[TensorLike], op: str = "sum") -> list[TensorValue]:
        return on_values(F.allreduce)(inputs, op)


sys.modules[__name__].__class__ = _Callable
