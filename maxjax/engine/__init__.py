"""Compiles graphs and runs them."""

from maxjax.engine._model import Model, TensorSpec
from maxjax.engine._session import InferenceSession
from maxjax.engine._sizing import RecompileWarning

__all__ = ["InferenceSession", "Model", "RecompileWarning", "TensorSpec"]
