"""`maxjax.nn.quantization`, at MAX's import path."""

from maxjax.nn.quantization import *  # noqa: F403
from maxjax.nn.quantization import __all__ as __all__
