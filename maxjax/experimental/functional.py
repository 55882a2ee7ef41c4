"""`maxjax.functional`, at MAX's import path."""

from maxjax.functional import *  # noqa: F403
from maxjax.functional import __all__ as __all__
