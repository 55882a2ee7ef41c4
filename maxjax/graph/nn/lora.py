"""A placeholder for attention with LoRA adapters."""

from maxjax.graph.nn._left_out import LeftOut

__all__ = ["AttentionWithRopeAndLoRA"]


class AttentionWithRopeAndLoRA(LeftOut):
    """Left out: it raises when it is called."""

    _advice = "Merge the adapter into the weights, and use AttentionWithRope."
