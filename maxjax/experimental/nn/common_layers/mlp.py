"""The gated feed-forward layer."""

from maxjax.nn import Linear, Module
from maxjax.nn._functions import activation_function_from_name
from maxjax.tensor import Tensor

__all__ = ["MLP"]


class MLP(Module[[Tensor], Tensor]):
    """Computes `down_proj(activation(gate_proj(x)) * up_proj(x))`."""

    def __init__(
        self,
        hidden_dim: int,
        feed_forward_length: int,
        bias: bool = False,
        activation_function: str = "silu",
    ) -> None:
        self.hidden_dim, self.feed_forward_length = hidden_dim, feed_forward_length
        self.activation_function = activation_function_from_name(activation_function)
        self.gate_proj = Linear(hidden_dim, feed_forward_length, bias=bias)
        self.down_proj = Linear(feed_forward_length, hidden_dim, bias=bias)
        self.up_proj = Linear(hidden_dim, feed_forward_length, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation_function(self.gate_proj(x)) * self.up_proj(x))
