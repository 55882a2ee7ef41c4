"""`maxjax.nn.rope`, at MAX's import path."""

from maxjax.nn.rope import *  # noqa: F403
from maxjax.nn.rope import __all__ as __all__
