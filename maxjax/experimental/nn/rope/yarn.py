"""`maxjax.nn.rope.yarn`, at MAX's import path."""

from maxjax.nn.rope.yarn import *  # noqa: F403
from maxjax.nn.rope.yarn import __all__ as __all__
