"""Custom ops: Pallas kernels that `F.custom` and `F.inplace_custom` call by name."""

from maxjax.custom import kernels  # noqa: F401  (registers the built-in ones)
from maxjax.custom._check import check
from maxjax.custom._registry import register, register_launcher

__all__ = ["check", "register", "register_launcher"]
