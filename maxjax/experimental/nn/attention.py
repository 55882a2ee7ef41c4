"""`maxjax.nn.attention`, at MAX's import path."""

from maxjax.nn.attention import *  # noqa: F403
from maxjax.nn.attention import __all__ as __all__
