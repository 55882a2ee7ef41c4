"""`maxjax.nn.embedding`, at MAX's import path."""

from maxjax.nn.embedding import *  # noqa: F403
from maxjax.nn.embedding import __all__ as __all__
