"""`maxjax.nn.sequential`, at MAX's import path."""

from maxjax.nn.sequential import *  # noqa: F403
from maxjax.nn.sequential import __all__ as __all__
