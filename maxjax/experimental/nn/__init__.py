"""`maxjax.nn`, at MAX's import path."""

import importlib as _importlib

from maxjax.nn import *  # noqa: F403
from maxjax.nn import __all__ as __all__

norm = _importlib.import_module(f"{__name__}.norm")  # which has more than `maxjax.nn.norm`
