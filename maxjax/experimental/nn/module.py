"""`maxjax.nn.module`, at MAX's import path."""

from maxjax.nn.module import *  # noqa: F403
from maxjax.nn.module import __all__ as __all__
