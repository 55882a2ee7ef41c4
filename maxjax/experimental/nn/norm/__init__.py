"""`maxjax.nn.norm`, at MAX's import path, where `rms_norm` is also a function."""

from maxjax.experimental.nn.norm import group_norm, layer_norm
from maxjax.experimental.nn.norm.rms_norm import rms_norm
from maxjax.nn import norm as _norm
from maxjax.nn.norm import *  # noqa: F403

__all__ = ["group_norm", "layer_norm", "rms_norm"]
__all__ += _norm.__all__
