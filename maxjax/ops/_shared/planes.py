"""A narrow `[out, in]` matrix as planes of int32 words, the layout that XLA's CPU loops vectorize.

Each group of 32 inputs has a few words of whole fields, lowest first, and `words[w, g, n]` is word
`w` of group `g` of output `n`. A quantized matrix also has float32 `scales` and perhaps `minimums`,
laid out alike. No field straddles two words, so 5-bit and 6-bit codes leave some bits idle.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._types.quantization import QuantizationEncoding
from maxjax.ops._shared.blocks import FORMATS, GROUP, read_groups
from maxjax.ops._tuned import vector_product

Encoding = QuantizationEncoding | None  # None stands for bfloat16

_REPACKED_AT_ONCE = 256  # rows, which bounds the memory that unpacked codes take


def field_bits(encoding: Encoding) -> int:
    return 16 if encoding is None else FORMATS[encoding].bits


def _slots(bits: int) -> np.ndarray:
    """Returns the element that each field of each word holds. Idle ones count past the group."""
    per_word = 32 // bits
    return np.arange(-(-GROUP // per_word) * per_word).reshape(-1, per_word)


def sign_bits(encoding: Encoding) -> np.ndarray:
    """Returns the bit that is flipped in each field's code: one with the word's sign is signed."""
    bits = field_bits(encoding)
    is_top = np.arange(1, 32 // bits + 1) * bits == 32
    return np.where(is_top & (encoding is not None), 2 ** (bits - 1), 0).astype(np.int32)


def _by_slot(groups: Array, bits: int) -> Array:
    slots = _slots(bits)
    widths = [(0, 0)] * (groups.ndim - 1) + [(0, slots.size - GROUP)]
    return jnp.pad(groups, widths).reshape(*groups.shape[:-1], *slots.shape)


@functools.partial(jax.jit, static_argnums=1)
def repack(matrix: Array, encoding: Encoding) -> list[Array]:
    bits = field_bits(encoding)

    def of_row(row: Array) -> list[Array]:
        factors: list[Array] = []
        if encoding is None:
            codes = row.reshape(-1, GROUP)
        else:
            codes, *factors = (x for x in read_groups(row, encoding) if x is not None)
        fields = _by_slot(codes.astype(jnp.int32), bits) ^ sign_bits(encoding)
        shifted = (fields[..., i] << bits * i for i in range(32 // bits))
        return [functools.reduce(jnp.bitwise_or, shifted), *factors]

    if encoding is None:
        matrix = lax.bitcast_convert_type(matrix, jnp.uint16)
    return [part.T for part in lax.map(of_row, matrix, batch_size=_REPACKED_AT_ONCE)]


def _expand(planes: Sequence[Array], encoding: Encoding) -> Array:
    """Returns the float32 values, as `[words, fields, groups, outputs]`."""
    bits = field_bits(encoding)
    words, *factors = (part[:, None] for part in planes)
    shifts = np.arange(32 // bits, dtype=np.int32)[:, None, None] * bits
    if encoding is None:
        return lax.bitcast_convert_type(words >> shifts << 16, jnp.float32)
    codes = (words >> shifts & 2**bits - 1) ^ sign_bits(encoding)[:, None, None]
    scales, *minimums = factors
    if len(scales) == 2:
        scales = jnp.where(_slots(bits)[..., None, None] < GROUP // 2, scales[:1], scales[1:])
    return sum(minimums, (codes - FORMATS[encoding].zero).astype(jnp.float32) * scales)


def product(rows: Array, planes: Sequence[Array], encoding: Encoding) -> Array:
    """Multiplies a matrix of rows by the expanded planes."""
    _, groups, outputs = planes[0].shape
    slots = _by_slot(rows.reshape(rows.shape[0], groups, GROUP), field_bits(encoding))
    matrix = _expand(planes, encoding).reshape(-1, outputs).astype(rows.dtype)
    rows = slots.transpose(0, 2, 3, 1).reshape(rows.shape[0], len(matrix))
    return vector_product.matmul(rows, matrix)
