"""`maxjax.nn.conv`, at MAX's import path."""

from maxjax.nn.conv import *  # noqa: F403
from maxjax.nn.conv import __all__ as __all__
