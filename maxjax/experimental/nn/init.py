"""`maxjax.nn.init`, at MAX's import path."""

from maxjax.nn.init import *  # noqa: F403
from maxjax.nn.init import __all__ as __all__
