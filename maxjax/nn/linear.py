"""The fully connected layer."""

from collections.abc import Iterable
from typing import Any

from maxjax import random
from maxjax._kit.shapes import is_tensor
from maxjax._types.arrays import TensorLike
from maxjax._types.dim import Dim, DimLike
from maxjax._types.habits import explains_bad_calls
from maxjax.nn._checks import check_axis_size, count
from maxjax.nn._functions import times_transpose
from maxjax.nn._quantizable import Quantizable, float_type
from maxjax.nn.module import Module
from maxjax.tensor import Tensor

__all__ = ["Linear"]


class Linear(Module[[TensorLike], Any], Quantizable):
    """Computes `x @ weight.T + bias`.

    Attributes:
        weight: `[out_dim, in_dim]`, standard normal at first.
        bias: `[out_dim]`, likewise; or the int 0 if there is none.
        quantization_encoding: None, unless `weight` is quantized: uint8 `[out_dim, bytes]`.

    Example:
        >>> from maxjax import nn
        >>> print(nn.Linear(3, 5)(Tensor.ones([2, 3])).shape)
        [2, 5]
    """

    @explains_bad_calls
    def __init__(self, in_dim: DimLike, out_dim: DimLike, *, bias: bool = True) -> None:
        shape = count(self, "out_dim", out_dim), count(self, "in_dim", in_dim)
        self.weight: Tensor = random.normal(shape)
        self.bias: Any = random.normal(shape[:1]) if bias else 0

    @property
    def in_dim(self) -> Dim:
        """The size of the input's last axis."""
        return Dim(float_type(self).shape[1])

    @property
    def out_dim(self) -> Dim:
        """The size of the result's last axis."""
        return self.weight.shape[0]

    def forward(self, x: Any) -> Tensor:
        check_axis_size(self, x, -1, float_type(self).shape[1], "in_dim")
        product = times_transpose(x, self.weight, self.quantization_encoding)
        return product + self.bias if is_tensor(self.bias) or self.bias else product

    def __rich_repr__(self) -> Iterable[object]:
        yield "in_dim", self.in_dim
        yield "out_dim", self.out_dim
        yield "bias", is_tensor(self.bias), True
        if self.quantization_encoding is not None:
            yield "encoding", self.quantization_encoding.name
