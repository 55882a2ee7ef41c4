"""`maxjax.nn.rope.rope`, at MAX's import path."""

from maxjax.nn.rope.rope import *  # noqa: F403
from maxjax.nn.rope.rope import __all__ as __all__
