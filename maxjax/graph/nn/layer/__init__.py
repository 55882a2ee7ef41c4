"""The bases of the layers."""

from maxjax.graph.nn.layer.layer import (
    Layer,
    Module,
    Shardable,
    add_layer_hook,
    clear_hooks,
    recursive_named_layers,
)
from maxjax.graph.nn.layer.layer_list import LayerList

__all__ = [
    "Layer",
    "LayerList",
    "Module",
    "Shardable",
    "add_layer_hook",
    "clear_hooks",
    "recursive_named_layers",
]
