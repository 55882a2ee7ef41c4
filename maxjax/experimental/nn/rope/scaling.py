"""`maxjax.nn.rope.scaling`, at MAX's import path."""

from maxjax.nn.rope.scaling import *  # noqa: F403
from maxjax.nn.rope.scaling import __all__ as __all__
