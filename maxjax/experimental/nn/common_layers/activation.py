"""Activations by name."""

from maxjax.nn._functions import activation_function_from_name

__all__ = ["activation_function_from_name"]
