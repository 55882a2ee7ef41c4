"""The RMS norms, at MAX's import path."""

from maxjax import functional as F
from maxjax._types.arrays import TensorLike
from maxjax.nn.norm import GemmaRMSNorm, RMSNorm
from maxjax.tensor import Tensor

__all__ = ["GemmaRMSNorm", "RMSNorm", "rms_norm"]


def rms_norm(
    x: Tensor,
    weight: TensorLike,
    eps: float,
    weight_offset: float = 0.0,
    multiply_before_cast: bool = False,
) -> Tensor:
    """`F.rms_norm`, with other names for its arguments."""
    return F.rms_norm(x, weight, eps, weight_offset, multiply_before_cast)
