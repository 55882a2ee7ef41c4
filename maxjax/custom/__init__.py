"""Custom ops: Pallas kernels that `F.custom` and `F.inplace_custom` call by name."""

from maxjax.custom import kernels
from maxjax.custom._check import check
from maxjax.custom._registry import register, register_launcher

__all__ = ["check", "kernels", "register", "register_launcher"]
