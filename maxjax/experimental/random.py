"""`maxjax.random`, at MAX's import path."""

from maxjax.random import *  # noqa: F403
from maxjax.random import __all__ as __all__
