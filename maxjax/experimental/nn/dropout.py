"""`maxjax.nn.dropout`, at MAX's import path."""

from maxjax.nn.dropout import *  # noqa: F403
from maxjax.nn.dropout import __all__ as __all__
