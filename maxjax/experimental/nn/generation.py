"""`maxjax.nn.generation`, at MAX's import path."""

from maxjax.nn.generation import *  # noqa: F403
from maxjax.nn.generation import __all__ as __all__
