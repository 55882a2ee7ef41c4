"""`maxjax.nn`, at MAX's import path."""

from maxjax.nn import *  # noqa: F403
from maxjax.nn import __all__ as __all__
