"""A placeholder for the settings of float8 and float4 weights."""

from maxjax.graph.nn._left_out import LeftOut

__all__ = ["QuantConfig"]


class QuantConfig(LeftOut):
    """Left out: it raises when it is called. Pass `quant_config=None`."""
