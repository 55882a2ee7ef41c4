"""Group norm, at MAX's import path."""

from maxjax.nn._functions import group_norm
from maxjax.nn.norm import GroupNorm

__all__ = ["GroupNorm", "group_norm"]
