"""The parts that MAX's models share."""

from maxjax.experimental.nn.common_layers import (
    activation,
    attention,
    functional_kernels,
    mlp,
    rotary_embedding,
)

__all__ = ["activation", "attention", "functional_kernels", "mlp", "rotary_embedding"]
