"""The dropout layer."""

from collections.abc import Iterable
from typing import Any

from maxjax import random
from maxjax._types.arrays import ArrayLike
from maxjax.nn.module import Module
from maxjax.ops.dropout import check_probability
from maxjax.tensor import Tensor

__all__ = ["Dropout"]


class Dropout(Module[..., Any]):
    """Applies `F.dropout` while training, and nothing after `eval()`.

    Under `jax.jit` and the like, call it with a `key`, or inside `random.using_key`.

    Example:
        >>> from maxjax import nn
        >>> layer = nn.Dropout(1.0)
        >>> layer(Tensor([1, 2])).tolist(), layer.eval()(Tensor([1, 2])).tolist()
        ([0.0, 0.0], [1.0, 2.0])
    """

    def __init__(self, p: float = 0.5) -> None:
        self.p = check_probability(p, "Dropout: p")

    def forward(self, x: Tensor, key: ArrayLike | None = None) -> Tensor:
        return random.dropout(x, self.p, self.training, key=key)

    def __rich_repr__(self) -> Iterable[object]:
        yield "p", self.p
