"""Rotary position embeddings, as in RoFormer."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from maxjax._dispatch.define import named_in_errors
from maxjax._types.defaults import resolve_dtype
from maxjax.errors import ArgumentError, ShapeError
from maxjax.nn._checks import count
from maxjax.nn._loading import as_parameter
from maxjax.nn.module import Module
from maxjax.ops.rotary import embed, rotate, rotate_from
from maxjax.tensor import Tensor

__all__ = [
    "RotaryEmbedding",
    "TransposedRotaryEmbedding",
    "embed",
    "positional_embedding",
    "rotate",
    "theta",
]


def _frequencies(dim: int, base: float) -> np.ndarray:
    dim = count("rope", "dim", dim)
    if dim % 2:
        raise ArgumentError(f"dim must be even, since elements rotate in pairs, got {dim}.")
    if not base > 0:
        raise ArgumentError(f"base must be positive, got {base}.")
    return float(base) ** -(np.arange(0, dim, 2) / dim)


def _table(frequencies: np.ndarray, length: int, scale: float = 1.0) -> Tensor:
    """Frequencies stay in float32 at least: a 16-bit one is a radian off within 500 positions."""
    dtype = resolve_dtype()
    precise = Tensor(frequencies.astype(np.float64 if dtype.size_in_bits == 64 else np.float32))
    return (embed(precise, length) * scale).cast(dtype)


@named_in_errors
def theta(dim: int, base: float) -> Tensor:
    """Returns the `dim / 2` frequencies `base ** (-2 * i / dim)`, in the default dtype.

    Example:
        >>> theta(4, 16.0).tolist()
        [1.0, 0.25]
    """
    return Tensor(_frequencies(dim, base).astype(resolve_dtype().dtype))


@named_in_errors
def positional_embedding(dim: int, base: float, max_sequence_length: int) -> Tensor:
    """Returns `embed(theta(dim, base), max_sequence_length)`: a `RotaryEmbedding`'s weight.

    Example:
        >>> print(positional_embedding(8, 10000.0, 128).shape)
        [128, 4, 2]
    """
    return _table(_frequencies(dim, base), max_sequence_length)


class RotaryEmbedding(Module[..., Any]):
    """Rotates adjacent pairs of a `[batch, length, heads, dim]` input by their position's angles.

    Call it with `x` and, when decoding, `start_pos`: the position of the first element, as an
    int, a dim or a tensor. The result has the dtype of `x`.

    Args:
        weight: `[max_sequence_length, dim / 2, 2]` cosines and sines, as `positional_embedding`
            gives. It is a parameter.

    Example:
        >>> quarter_turns = Tensor([[[1, 0]], [[0, 1]]])
        >>> RotaryEmbedding(quarter_turns)(Tensor([[[[3, 4]]]]), start_pos=1).tolist()
        [[[[-4.0, 3.0]]]]
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight = as_parameter("weight", weight)
        if self.weight.rank != 3 or self.weight.shape[2] != 2:
            raise ShapeError(
                f"{type(self).__name__}: weight must be [max_sequence_length, dim / 2, 2], got "
                f"{self.weight.shape}.\nMake it with rope.positional_embedding."
            )

    @property
    def dim(self) -> int:
        """The size of the input's last axis."""
        return 2 * int(self.weight.shape[1])

    @property
    def max_sequence_length(self) -> int:
        """The number of positions in the table."""
        return int(self.weight.shape[0])

    def forward(self, x: Any, start_pos: Any = 0) -> Tensor:
        return rotate_from(x, self.weight, start_pos, adjacent=True)

    def __rich_repr__(self) -> Iterable[object]:
        yield "dim", self.dim
        yield "max_sequence_length", self.max_sequence_length


class TransposedRotaryEmbedding(RotaryEmbedding):
    """As `RotaryEmbedding`, but pairs element `i` with `i + dim / 2`, as `transformers` does."""

    def forward(self, x: Any, start_pos: Any = 0) -> Tensor:
        return rotate_from(x, self.weight, start_pos, adjacent=False)
