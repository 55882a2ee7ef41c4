"""MAX's import paths. Most of these modules only re-export those at the top of maxjax."""

from maxjax.experimental import functional, nn, random, tensor
from maxjax.tensor import Tensor

__all__ = ["Tensor", "functional", "nn", "random", "tensor"]
