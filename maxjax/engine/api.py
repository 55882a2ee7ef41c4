"""MAX's other import path for `maxjax.engine`."""

from maxjax.custom._extensions import CustomExtensionsType, CustomExtensionType
from maxjax.engine import InferenceSession, Model, TensorSpec

__all__ = ["CustomExtensionType", "CustomExtensionsType", "InferenceSession", "Model", "TensorSpec"]
