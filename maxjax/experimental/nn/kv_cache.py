"""`maxjax.nn.kv_cache`, at MAX's import path."""

from maxjax.nn.kv_cache import *  # noqa: F403
from maxjax.nn.kv_cache import __all__ as __all__
