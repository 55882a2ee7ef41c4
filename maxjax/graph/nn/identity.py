"""The layer that does nothing."""

from typing import TypeVar

from maxjax.graph.nn.layer import Module

__all__ = ["Identity"]

_T = TypeVar("_T")


class Identity(Module):
    """Returns its input."""

    def __call__(self, x: _T) -> _T:
        return x
