"""`maxjax.tensor`, at MAX's import path."""

from maxjax.tensor import *  # noqa: F403
from maxjax.tensor import __all__ as __all__
