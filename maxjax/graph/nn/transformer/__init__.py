"""What a transformer returns. Its blocks are left out, as they need the paged cache."""

from maxjax.graph.nn.transformer.transformer import ReturnHiddenStates, ReturnLogits

__all__ = ["ReturnHiddenStates", "ReturnLogits"]
