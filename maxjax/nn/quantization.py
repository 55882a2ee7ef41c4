"""Converts a model to quantized weights."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from maxjax import functional as F
from maxjax._types.quantization import EncodingLike
from maxjax.errors import UsageError
from maxjax.nn._quantizable import float_type, quantizable_layers, set_weight
from maxjax.nn.module import Module
from maxjax.ops import quantized
from maxjax.tensor import Tensor

__all__ = ["quantize"]

_M = TypeVar("_M", bound=Module)


def quantize(
    model: _M, encoding: EncodingLike, *, where: Callable[[str], bool] | None = None
) -> _M:
    """Quantizes the weight of each `Linear` and `Embedding` in place, and returns the model.

    It leaves a weight that is quantized already, or whose rows are no multiple of 32. Tied weights
    stay tied, and lazy ones lazy. Floats that are loaded afterwards are quantized as they are read.

    Args:
        encoding: Q4_0 or Q8_0.
        where: Says by a weight's name whether to convert it. A tied one must pass by each name.

    Example:
        >>> from maxjax import nn
        >>> quantize(nn.Linear(64, 3), "q4_0")
        Linear(in_dim=Dim(64), out_dim=Dim(3), encoding='q4_0')
    """
    if not isinstance(model, Module):
        raise UsageError(
            f"nn.quantize needs a Module, got {type(model).__name__}.\nF.quantize takes a tensor."
        )
    encoding = quantized.writable(encoding)
    layers = [(name, layer, layer.weight) for name, layer in quantizable_layers(model)]
    kept = {id(weight) for name, _, weight in layers if where is not None and not where(name)}
    converted: dict[int, Tensor] = {}
    for _, layer, weight in layers:
        is_whole = int(float_type(layer).shape[-1]) % encoding.elements_per_block == 0
        if is_whole and weight.dtype.is_float() and id(weight) not in kept | converted.keys():
            with contextlib.nullcontext() if weight.real else F.lazy():
                converted[id(weight)] = quantized.quantize(encoding, weight)
    for _, layer, weight in layers:
        if id(weight) in converted:
            set_weight(layer, converted[id(weight)], encoding)
    return model
