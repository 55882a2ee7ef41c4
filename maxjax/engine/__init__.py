"""Compiles graphs and runs them."""

from maxjax.engine._model import Model, RecompileWarning, TensorSpec
from maxjax.engine._session import InferenceSession

__all__ = ["InferenceSession", "Model", "RecompileWarning", "TensorSpec"]
