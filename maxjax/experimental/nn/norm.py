"""`maxjax.nn.norm`, at MAX's import path."""

from maxjax.nn.norm import *  # noqa: F403
from maxjax.nn.norm import __all__ as __all__
