"""Runs a layer's shards."""

from collections.abc import Callable, Sequence

from maxjax._graph.value import TensorValue
from maxjax.errors import ArgumentError
from maxjax.graph.nn.transformer.transformer import ReturnHiddenStates, ReturnLogits

__all__ = ["ReturnHiddenStates", "ReturnLogits", "forward_sharded_layers"]


def forward_sharded_layers(
    layers: Sequence[Callable[[TensorValue], TensorValue]], xs: Sequence[TensorValue]
) -> list[TensorValue]:
    """Returns the result of each layer on its own value."""
    if len(layers) != len(xs):
        raise ArgumentError(f"{len(layers)} layers need as many values, got {len(xs)}.")
    return [layer(x) for layer, x in zip(layers, xs, strict=True)]
