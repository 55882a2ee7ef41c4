"""What the layers compute, apart from how they hold weights. `graph.nn` calls these too."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from maxjax import functional as F
from maxjax._dispatch.handles import Handle, shape_of
from maxjax._types.arrays import TensorLike
from maxjax._types.quantization import QuantizationEncoding
from maxjax.dtype import DType
from maxjax.errors import ArgumentError
from maxjax.ops.quantized import dequantize, qmatmul
from maxjax.tensor import Tensor

_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "tanh": F.tanh,
    "sigmoid": F.sigmoid,
}


def activation_function_from_name(name: str) -> Callable[..., Any]:
    """Returns the op for `silu`, `gelu`, `gelu_tanh`, `relu`, `tanh` or `sigmoid`."""
    if name not in _ACTIVATIONS:
        raise ArgumentError(f"an activation is one of {', '.join(_ACTIVATIONS)}, got {name!r}.")
    return _ACTIVATIONS[name]


def times_transpose(x: Any, weight: Any, encoding: QuantizationEncoding | None) -> Tensor:
    if encoding is not None:
        return qmatmul(encoding, None, x, weight)
    return F.tensordot(x, weight, (-1, 1))  # run eagerly, `weight.T` would copy it on every call


def look_up(table: Any, indices: Any, encoding: QuantizationEncoding | None) -> Tensor:
    rows = F.gather(table, indices, axis=0)
    return rows if encoding is None else dequantize(encoding, rows)


def layer_norm(
    x: Any, gamma: TensorLike | None, beta: TensorLike | None, eps: float, keep_dtype: bool
) -> Tensor:
    """`F.layer_norm` in the dtype of `x`, by way of float32 unless `keep_dtype`."""
    operands = [x, *_scale_and_shift(x, -1, gamma, beta)]
    if not keep_dtype:
        operands = [F.cast(operand, DType.float32) for operand in operands]
    input, scale, shift = operands
    return _in_dtype_of(x, F.layer_norm(input, scale, shift, eps))


def group_norm(
    x: Any, weight: TensorLike | None, bias: TensorLike | None, num_groups: int, eps: float
) -> Tensor:
    """`F.group_norm` in the dtype of `x`."""
    gamma, beta = _scale_and_shift(x, 1, weight, bias)
    return _in_dtype_of(x, F.group_norm(x, gamma, beta, num_groups, eps))


def _scale_and_shift(x: object, axis: int, weight: object, bias: object) -> list[Any]:
    """Fills in absent parameters with host arrays, which follow the input's dtype and device."""
    size = shape_of(x)[axis:][:1]
    return [
        np.ones(tuple(map(int, size)), np.float32) if weight is None else weight,
        np.zeros(tuple(map(int, size)), np.float32) if bias is None else bias,
    ]


def _in_dtype_of(x: object, result: Tensor) -> Tensor:
    if isinstance(x, Handle) and x.dtype.is_float() and x.dtype != result.dtype:
        return result.cast(x.dtype)
    return result
