"""Decoders on a paged cache, on one device or divided among several."""

from maxjax.graph.nn.transformer.distributed_transformer import (
    DistributedLogitsPostprocessMixin,
    DistributedTransformer,
    DistributedTransformerBlock,
)
from maxjax.graph.nn.transformer.transformer import (
    LogitsPostprocessMixin,
    ReturnHiddenStates,
    ReturnLogits,
    Transformer,
    TransformerBlock,
)

__all__ = [
    "DistributedLogitsPostprocessMixin",
    "DistributedTransformer",
    "DistributedTransformerBlock",
    "LogitsPostprocessMixin",
    "ReturnHiddenStates",
    "ReturnLogits",
    "Transformer",
    "TransformerBlock",
]
