"""The parts that MAX's models share, but for those that need its paged cache."""

from maxjax.experimental.nn.common_layers import activation, mlp, rotary_embedding

__all__ = ["activation", "mlp", "rotary_embedding"]
