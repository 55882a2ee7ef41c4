"""Quantized weights: uint8 arrays whose last axis holds whole blocks of one of GGML's encodings."""

import math

import jax.numpy as jnp
from jax import Array

from maxjax._dispatch.define import call_op, composite, op_with
from maxjax._kit.dtypes import at_least_float32, is_float
from maxjax._kit.op import Op
from maxjax._kit.roles import Exact, Operand
from maxjax._kit.shapes import check_min_rank, is_static, show
from maxjax._kit.traits import PARALLEL
from maxjax._types.arrays import Shaped
from maxjax._types.quantization import (
    EncodingLike,
    QuantizationConfig,
    QuantizationEncoding,
    expanded_shape,
)
from maxjax.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError, UsageError
from maxjax.ops._shared import blocks
from maxjax.ops._tuned import vector_product
from maxjax.ops._tuned.panels import by_gpu_panels, by_panels


@op_with(axes=PARALLEL)
def quantize(encoding: EncodingLike, x: Operand) -> Array:
    """Rounds floats to Q4_0 or Q8_0, and returns the bytes that GGML would.

    The last axis of `x` must be a multiple of 32.

    Example:
        >>> blocks = quantize("q4_0", jnp.ones((3, 64)))
        >>> blocks.dtype.name, blocks.shape
        ('uint8', (3, 36))
    """
    encoding = writable(encoding)
    _check_float(x=x)
    _check_whole_blocks("x", x, encoding, encoding.elements_per_block, "elements")
    return blocks.compress(x, encoding)


@op_with(axes=PARALLEL)
def dequantize(encoding: EncodingLike, quantized: Exact) -> Array:
    """Returns the float32 values that the blocks along the last axis stand for.

    Example:
        >>> dequantize("q4_0", quantize("q4_0", jnp.full(32, 1.5)))[:2].tolist()
        [1.5, 1.5]
    """
    return blocks.expand(quantized, check_blocks("quantized", quantized, encoding))


@composite
def qmatmul(
    encoding: EncodingLike, config: QuantizationConfig | None, lhs: Operand, *rhs: Exact
) -> Array:
    """Returns `lhs @ dequantize(encoding, rhs).T`, in the dtype of `lhs`.

    Sums are at least float32, and gradients flow to `lhs`. In a compiled model on a CPU, a kernel
    rounds `lhs` to 16 bits, which costs under 1e-4 of a row's largest result. On a GPU,
    the weights are rounded to the dtype of a 16-bit `lhs`, for the tensor cores.

    Args:
        config: None. In MAX it describes GPTQ, which is not supported.
        lhs: Floats, `[..., in]`.
        *rhs: One uint8 matrix, `[out, bytes]`.

    Example:
        >>> weight = quantize("q4_0", jnp.full((2, 32), 0.5))
        >>> qmatmul("q4_0", None, jnp.ones(32), weight).tolist()
        [16.0, 16.0]
    """
    encoding = _readable(encoding)
    if config is not None:
        raise ArgumentError(f"config must be None for {encoding.value}, got {config!r}.")
    if len(rhs) != 1:
        raise UsageError(f"{encoding.value} takes one matrix after lhs, got {len(rhs)}.")
    return call_op(QMATMUL, lhs, rhs[0], encoding)


def writable(encoding: EncodingLike) -> QuantizationEncoding:
    encoding = QuantizationEncoding(encoding)
    if encoding not in blocks.WRITERS:
        raise UnsupportedError(
            f"only Q4_0 and Q8_0 can be made, not {encoding.value}.\n"
            "llama.cpp's llama-quantize makes the others."
        )
    return encoding


def _readable(encoding: EncodingLike) -> QuantizationEncoding:
    encoding = QuantizationEncoding(encoding)
    if not encoding.is_gguf:
        raise UnsupportedError(f"{encoding.value} is not supported: only GGML's encodings are.")
    return encoding


def _check_float(**operands: Array) -> None:
    for name, x in operands.items():
        if not is_float(x.dtype):
            raise DTypeError(f"{name} must hold real floats, got {x.dtype}.")


def check_blocks(name: str, x: Shaped, encoding: EncodingLike) -> QuantizationEncoding:
    encoding = _readable(encoding)
    if x.dtype != jnp.uint8:
        raise DTypeError(f"{name} must be uint8, the bytes of the blocks, got {x.dtype}.")
    _check_whole_blocks(name, x, encoding, encoding.block_size, "bytes")
    return encoding


def _check_whole_blocks(
    name: str, x: Shaped, encoding: QuantizationEncoding, block: int, unit: str
) -> None:
    check_min_rank(1, **{name: x})
    if not is_static(x.shape[-1]):
        raise UsageError(f"the last axis of {name} must have a static size, got {x.shape[-1]}.")
    if x.shape[-1] % block:
        raise ShapeError(
            f"the last axis of {name} must be whole {encoding.value} blocks of {block} {unit}, "
            f"got {x.shape[-1]}."
        )


def _qmatmul(lhs: Exact, rhs: Exact, encoding: QuantizationEncoding) -> Array:
    _check_float(lhs=lhs)
    check_min_rank(1, lhs=lhs)
    if rhs.ndim != 2:
        raise UsageError(f"rhs must be a matrix, got shape {show(rhs.shape)}.")
    _, inputs = expanded_shape(rhs.shape, check_blocks("rhs", rhs, encoding))
    if lhs.shape[-1] != inputs:
        raise ShapeError(
            f"the last axis of lhs must match the {inputs} elements in a row of rhs, "
            f"got {lhs.shape[-1]}."
        )
    rows = lhs.reshape(math.prod(lhs.shape[:-1]), inputs)
    return _times_blocks(rows, rhs, encoding).reshape(*lhs.shape[:-1], rhs.shape[0])


@by_gpu_panels
@by_panels
def _times_blocks(rows: Array, matrix: Array, encoding: QuantizationEncoding) -> Array:
    wide = at_least_float32(rows)
    expanded = blocks.expand(matrix, encoding).astype(wide.dtype)
    return vector_product.tensordot(wide, expanded, (1,), (1,)).astype(rows.dtype)


QMATMUL = Op(_qmatmul, "qmatmul", axes=PARALLEL, id="qmatmul")
