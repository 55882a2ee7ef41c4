"""`Signals`, at the path where programs written for MAX look for it."""

from maxjax.collectives import Signals

__all__ = ["Signals"]
