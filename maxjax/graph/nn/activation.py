"""Activations by name."""

from collections.abc import Callable

from maxjax._graph.value import TensorValue, on_values
from maxjax.graph import ops
from maxjax.nn import _functions

__all__ = ["activation_function_from_name"]


def activation_function_from_name(name: str) -> Callable[..., TensorValue]:
    """Returns the op for `silu`, `gelu`, `gelu_tanh`, `relu`, `tanh` or `sigmoid`."""
    function = _functions.activation_function_from_name(name)
    return getattr(ops, name, None) or on_values(function)
