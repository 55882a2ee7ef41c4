"""MAX's other import path for `maxjax.engine`."""

from maxjax.engine import InferenceSession, Model, TensorSpec

__all__ = ["InferenceSession", "Model", "TensorSpec"]
