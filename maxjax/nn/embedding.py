"""The lookup table layer."""

from collections.abc import Iterable
from typing import Any

from maxjax import functional as F
from maxjax import random
from maxjax._types.arrays import TensorLike
from maxjax._types.dim import Dim, DimLike
from maxjax._types.habits import explains_bad_calls
from maxjax._types.shape import Shape, ShapeLike
from maxjax.errors import UsageError
from maxjax.nn._checks import count
from maxjax.nn._functions import look_up
from maxjax.nn._quantizable import Quantizable, float_type
from maxjax.nn.module import Module
from maxjax.tensor import Tensor

__all__ = ["Embedding"]


class Embedding(Module[[TensorLike], Any], Quantizable):
    """Replaces each index by its row of a table. An index out of range is an `IndexError`.

    Args:
        dim: The size of a row.
        dims: In place of `dim`, the shape of a row.

    Attributes:
        weight: `[vocab_size, *dims]`, standard normal at first.
        quantization_encoding: None, unless `weight` is quantized: uint8 `[vocab_size, bytes]`.
            Only the rows that are read are expanded, to the dtype that the table had.

    Example:
        >>> from maxjax import nn
        >>> print(nn.Embedding(100, dim=8)(np.array([[4, 2, 4]])).shape)
        [1, 3, 8]
    """

    @explains_bad_calls
    def __init__(
        self, vocab_size: DimLike, *, dim: DimLike | None = None, dims: ShapeLike | None = None
    ) -> None:
        if (dim is None) == (dims is None):
            raise UsageError("Embedding needs exactly one of dim and dims.")
        row = [count(self, "dim", size) for size in ([dim] if dims is None else Shape(dims))]
        self.weight: Tensor = random.normal([count(self, "vocab_size", vocab_size), *row])

    @property
    def vocab_size(self) -> Dim:
        """The number of rows."""
        return self.weight.shape[0]

    @property
    def dims(self) -> Shape:
        """The shape of a row."""
        return Shape(float_type(self).shape[1:])

    @property
    def dim(self) -> Dim:
        """The size of a row that is a vector."""
        if len(self.dims) != 1:
            raise UsageError(f"the rows have shape {self.dims}, so there is no one dim.\nUse dims.")
        return self.dims[0]

    def forward(self, indices: Any) -> Tensor:
        rows = look_up(self.weight, indices, self.quantization_encoding)
        return rows if self.quantization_encoding is None else F.cast(rows, self._float_dtype)

    def __rich_repr__(self) -> Iterable[object]:
        yield "vocab_size", self.vocab_size
        yield ("dim", self.dim) if len(self.dims) == 1 else ("dims", self.dims)
        if self.quantization_encoding is not None:
            yield "encoding", self.quantization_encoding.name
