"""GGML's blocks: reads each encoding into one common form, and writes two of them."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._types.quantization import QuantizationEncoding as Encoding
from maxjax._types.quantization import expanded_shape

GROUP = 32


class Groups(NamedTuple):
    """Runs of 32 elements, each of which is `scale * (code - zero) + minimum`.

    Attributes:
        codes: `[..., 32]`, unsigned.
        scales: `[..., 1]`, or `[..., 2]` where each half has its own.
        minimums: `[..., 1]`, if the encoding has them.
    """

    codes: Array
    scales: Array
    minimums: Array | None = None


class Format(NamedTuple):
    bits: int
    zero: int
    read: Callable[[Array], Groups]


def _half(blocks: Array, start: int) -> Array:
    low, high = (blocks[..., i : i + 1].astype(jnp.uint16) for i in (start, start + 1))
    return lax.bitcast_convert_type(low | high << 8, jnp.float16).astype(jnp.float32)


def _fields(data: Array, bits: int, run: int) -> Array:
    """Splits bytes into fields: those of a run of bytes come lowest field first."""
    *leading, size = data.shape
    runs = data.reshape(*leading, size // run, 1, run)
    fields = runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None] & np.uint8(2**bits - 1)
    return fields.reshape(*leading, size * 8 // bits)


def _eight_groups(x: Array) -> Array:
    return x.reshape(*x.shape[:-1], 8, x.shape[-1] // 8)


def _five_bits(data: Array) -> Array:
    return _fields(data[..., 4:], 4, 16) | _fields(data[..., :4], 1, 1) << 4


def _with_six_bit_factors(blocks: Array, codes: Array) -> Groups:
    first, second, rest = blocks[..., 4:8], blocks[..., 8:12], blocks[..., 12:16]
    scales = jnp.concatenate([first & 63, rest & 15 | first >> 6 << 4], -1)
    minimums = jnp.concatenate([second & 63, rest >> 4 | second >> 6 << 4], -1)
    parts = codes, _half(blocks, 0) * scales, -(_half(blocks, 2) * minimums)
    return Groups(*map(_eight_groups, parts))


def _q4_k(blocks: Array) -> Groups:
    return _with_six_bit_factors(blocks, _fields(blocks[..., 16:], 4, 32))


def _q5_k(blocks: Array) -> Groups:
    codes = _fields(blocks[..., 48:], 4, 32) | _fields(blocks[..., 16:48], 1, 32) << 4
    return _with_six_bit_factors(blocks, codes)


def _q6_k(blocks: Array) -> Groups:
    codes = _fields(blocks[..., :128], 4, 64) | _fields(blocks[..., 128:192], 2, 32) << 4
    scales = _half(blocks, 208) * lax.bitcast_convert_type(blocks[..., 192:208], jnp.int8)
    return Groups(_eight_groups(codes), _eight_groups(scales))


FORMATS = {
    Encoding.Q4_0: Format(4, 8, lambda b: Groups(_fields(b[..., 2:], 4, 16), _half(b, 0))),
    Encoding.Q4_1: Format(
        4, 0, lambda b: Groups(_fields(b[..., 4:], 4, 16), _half(b, 0), _half(b, 2))
    ),
    Encoding.Q5_0: Format(5, 16, lambda b: Groups(_five_bits(b[..., 2:]), _half(b, 0))),
    Encoding.Q5_1: Format(5, 0, lambda b: Groups(_five_bits(b[..., 4:]), _half(b, 0), _half(b, 2))),
    Encoding.Q8_0: Format(8, 128, lambda b: Groups(b[..., 2:] ^ np.uint8(128), _half(b, 0))),
    Encoding.Q4_K: Format(4, 0, _q4_k),
    Encoding.Q5_K: Format(5, 0, _q5_k),
    Encoding.Q6_K: Format(6, 32, _q6_k),
}


def read_groups(data: Array, encoding: Encoding) -> Groups:
    """Returns the groups of each row of bytes, along a new axis before the last."""
    *leading, size = data.shape
    blocks = data.reshape(*leading, size // encoding.block_size, encoding.block_size)
    count = expanded_shape(data.shape, encoding)[-1] // GROUP
    parts = [x for x in FORMATS[encoding].read(blocks) if x is not None]
    return Groups(*(x.reshape(*leading, count, x.shape[-1]) for x in parts))


def expand(data: Array, encoding: Encoding) -> Array:
    """Returns the float32 values. Each is rounded once, so fusing the arithmetic changes none."""
    codes, scales, minimums = read_groups(data, encoding)
    centred = codes.astype(jnp.float32) - FORMATS[encoding].zero
    values = centred.reshape(*scales.shape, GROUP // scales.shape[-1]) * scales[..., None]
    if minimums is not None:
        values += minimums[..., None]
    return values.reshape(expanded_shape(data.shape, encoding))


def _over(groups: Array, scale: Array) -> Array:
    """Multiplies by the reciprocal, as GGML does, so that ties fall the same way."""
    return groups * jnp.where(scale == 0, 0, 1 / jnp.where(scale == 0, 1, scale))


def _to_q4_0(groups: Array) -> tuple[Array, Array]:
    extreme = jnp.take_along_axis(groups, jnp.abs(groups).argmax(-1, keepdims=True), -1)
    scale = extreme / -8
    codes = (jnp.clip(_over(groups, scale), -8, 7) + 8.5).astype(jnp.uint8)
    return scale, codes[..., :16] | codes[..., 16:] << 4


def _to_q8_0(groups: Array) -> tuple[Array, Array]:
    largest = jnp.abs(groups).max(-1, keepdims=True)
    # XLA would multiply by the rounded reciprocal of a constant.
    scale = largest / jnp.where(largest == 0, np.float32(1), np.float32(127))
    codes = lax.round(_over(groups, scale), lax.RoundingMethod.AWAY_FROM_ZERO).astype(jnp.int8)
    return scale, lax.bitcast_convert_type(codes, jnp.uint8)


WRITERS = {Encoding.Q4_0: _to_q4_0, Encoding.Q8_0: _to_q8_0}


def compress(x: Array, encoding: Encoding) -> Array:
    *leading, size = x.shape
    scale, codes = WRITERS[encoding](x.astype(jnp.float32).reshape(*leading, size // GROUP, GROUP))
    scale = lax.bitcast_convert_type(scale[..., 0].astype(jnp.float16), jnp.uint8)
    return jnp.concatenate([scale, codes], -1).reshape(
        *leading, size // GROUP * encoding.block_size
    )
