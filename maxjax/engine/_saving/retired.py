"""Ops that files of earlier releases name, and that nothing records any more.

Most were faster forms of a product. Each is replaced by the ops that it stood for as the file is
read, so that the model is tuned like any other.
"""

import inspect
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._ir.building import Builder, rewrite
from maxjax._ir.program import Node, Program, Use, Value
from maxjax._kit.op import Op, ops_by_id
from maxjax._kit.roles import Exact, Exacts, Operand
from maxjax._kit.traits import PARALLEL
from maxjax._types.quantization import QuantizationEncoding
from maxjax.ops._shared.blocks import FORMATS, GROUP
from maxjax.ops._tuned.panels import in_panels
from maxjax.ops.normalization import softmax
from maxjax.ops.products import matmul, tensordot

_matmul, _softmax, _tensordot = (
    inspect.unwrap(matmul),
    inspect.unwrap(softmax),
    inspect.unwrap(tensordot),
)


def _stored_product(x: Operand, matrix: Operand, axis: int) -> Array:
    return _tensordot(x, matrix, (-1, axis))


def _transposed_product(x: Operand, matrices: Exacts, axis: int) -> Array:
    return _tensordot(x, matrices[0], (-1, 1))


def _bfloat16_product(lhs: Operand, rhs: Operand) -> Array:
    return _tensordot(lhs, rhs, (-1, 1))


def _softmax_product(scores: Operand, axis: int, values: Operand) -> Array:
    return _matmul(_softmax(scores, axis), values)


def _planes_product(
    lhs: Exact, parts: Exacts, encoding: QuantizationEncoding | None = None
) -> Array:
    """It stays as it is: the planes do not hold all that a matrix of GGML's blocks would need."""
    rows = lhs.reshape(math.prod(lhs.shape[:-1]), lhs.shape[-1])

    def matrix(start: Array, count: int) -> Array:
        return _expand([lax.dynamic_slice_in_dim(x, start, count, 2) for x in parts], encoding)

    result = in_panels(rows, parts[0].shape[2], matrix)
    return result.reshape(*lhs.shape[:-1], result.shape[1]).astype(lhs.dtype)


def _expand(planes: Sequence[Array], encoding: QuantizationEncoding | None) -> Array:
    """Returns the float32 `[outputs, inputs]` matrix of some planes.

    Each group of 32 inputs has a few int32 words of whole fields, lowest first.
    `words[w, g, n]` is word `w` of group `g` of output `n`, and scales and minimums are laid out
    alike. Without an encoding the fields are bfloat16.
    """
    words, *factors = (plane.T for plane in planes)
    bits = 16 if encoding is None else FORMATS[encoding].bits
    shifts = np.arange(0, 33 - bits, bits, dtype=np.int32)
    fields = words[..., None] >> shifts & 2**bits - 1
    if encoding is None:
        return lax.bitcast_convert_type(fields << 16, jnp.float32).reshape(len(words), -1)
    flipped = np.where(shifts + bits == 32, 2 ** (bits - 1), 0).astype(np.int32)  # the word's sign
    codes = (fields ^ flipped).reshape(*words.shape[:2], -1)[..., :GROUP] - FORMATS[encoding].zero
    scales, *minimums = factors
    values = codes.astype(jnp.float32) * jnp.repeat(scales, GROUP // scales.shape[-1], -1)
    return sum(minimums, values).reshape(len(words), -1)


for _body in (_stored_product, _transposed_product, _bfloat16_product, _softmax_product):
    Op(_body, "matmul", id=_body.__name__[1:])
Op(_planes_product, "qmatmul", axes=PARALLEL, id="planes_product")


def _product(builder: Builder, x: Use, matrix: Use, axis: int) -> Sequence[Value]:
    return builder.call(ops_by_id["tensordot"], x, matrix, (-1, axis))


_REPLACEMENTS: dict[str, Callable[..., Sequence[Value]]] = {
    "stored_product": _product,
    "transposed_product": lambda builder, x, matrices, _: _product(builder, x, matrices[0], 1),
    "bfloat16_product": lambda builder, lhs, rhs: _product(builder, lhs, rhs, 1),
    "softmax_product": lambda builder, scores, axis, values: builder.call(
        ops_by_id["matmul"], *builder.call(ops_by_id["softmax"], scores, axis), values
    ),
}


def upgrade(program: Program) -> Program:
    def replaced(builder: Builder, node: Node) -> Sequence[Value] | None:
        replace = _REPLACEMENTS.get(node.op.id)
        return replace(builder, *node.arguments.values()) if replace else None

    return rewrite(program, replaced)
