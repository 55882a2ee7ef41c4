"""`maxjax.nn.linear`, at MAX's import path."""

from maxjax.nn.linear import *  # noqa: F403
from maxjax.nn.linear import __all__ as __all__
