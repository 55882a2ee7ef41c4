"""Layers that run in turn."""

from maxjax.graph.nn.layer import LayerList

__all__ = ["Sequential"]


class Sequential(LayerList):
    """A `LayerList` that is meant to be called."""
