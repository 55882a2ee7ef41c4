"""The layouts of the kernels' weights: panels of 16 outputs, which a tile reads in order."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._kit.layouts import Layout
from maxjax._types.quantization import QuantizationEncoding
from maxjax.ops._tuned.native.codes import PANEL


def _in_panels(rows: Array) -> Array:
    """Returns `[panels, PANEL, ...]`, with zeros for the outputs that the last panel lacks."""
    widths = [(0, -len(rows) % PANEL), *[(0, 0)] * (rows.ndim - 1)]
    return jnp.pad(rows, widths).reshape(-1, PANEL, *rows.shape[1:])


def _joined(parts: Array) -> Array:
    """Makes each two neighbours on the last axis one integer of twice the width, low part first."""
    low, high = (parts[..., i::2].astype(f"u{2 * parts.dtype.itemsize}") for i in (0, 1))
    return low | high << 8 * parts.dtype.itemsize


def _split(words: Array) -> Array:
    parts = lax.bitcast_convert_type(words, f"u{words.dtype.itemsize // 2}")
    return lax.collapse(parts, words.ndim - 1)


@dataclass(frozen=True)
class Panels(Layout):
    """A weight as panels of its outputs."""

    @property
    def outputs(self) -> int:
        return self.shape[0]

    def rows_of(self, panels: Array) -> Array:
        """Returns `[panels, PANEL, ...]`: the weights of each output of some panels."""
        raise NotImplementedError


@dataclass(frozen=True)
class FloatPanels(Panels):
    """`[panels, inputs, PANEL]` floats, but for bfloat16 words that hold two consecutive inputs.

    float16 is kept as its bits, and with 16 bits the inputs are made even.

    Attributes:
        axes: The weight's axis of outputs, and then its other axes as a tile goes through them.
    """

    axes: tuple[int, ...]

    @property
    def outputs(self) -> int:
        return self.shape[self.axes[0]]

    def pack(self, weight: Array) -> Array:
        rows = weight.transpose(self.axes).reshape(self.outputs, -1)
        if rows.dtype.itemsize == 2:
            bits = lax.bitcast_convert_type(rows, jnp.uint16)
            bits = jnp.pad(bits, [(0, 0), (0, rows.shape[1] % 2)])
            rows = _joined(bits) if rows.dtype == jnp.bfloat16 else bits
        return _in_panels(rows).swapaxes(1, 2)

    def rows_of(self, panels: Array) -> Array:
        rows, inputs = panels.swapaxes(1, 2), math.prod(self.shape) // self.outputs
        if rows.dtype == jnp.uint32:
            return lax.bitcast_convert_type(_split(rows)[..., :inputs], jnp.bfloat16)
        if rows.dtype == jnp.uint16:
            return lax.bitcast_convert_type(rows[..., :inputs], jnp.float16)
        return rows

    def unpack(self, packed: Array) -> Array:
        rows = lax.collapse(self.rows_of(packed), 0, 2)[: self.outputs]
        return rows.reshape([self.shape[i] for i in self.axes]).transpose(np.argsort(self.axes))


# Which 16-bit parts of a block are its float16 factors. The others are read as words.
_FACTORS = {
    QuantizationEncoding.Q4_1: (0, 2),
    QuantizationEncoding.Q5_1: (0, 2),
    QuantizationEncoding.Q4_K: (0, 2),
    QuantizationEncoding.Q5_K: (0, 2),
    QuantizationEncoding.Q6_K: (104, 105),
}


@dataclass(frozen=True)
class BlockPanels(Panels):
    """`[panels, blocks, words]`: GGML's bytes, interleaved as cpp/encodings.h describes."""

    encoding: QuantizationEncoding

    def pack(self, weight: Array) -> Array:
        start, end = _FACTORS.get(self.encoding, (0, 1))
        blocks = weight.reshape(len(weight), -1, self.encoding.block_size)
        parts = _in_panels(_joined(blocks))
        words = _joined(parts[..., :start] if start else parts[..., end:])
        factors, words = (
            lax.collapse(jnp.moveaxis(x, 1, 3), 2) for x in (parts[..., start:end], words)
        )
        return jnp.concatenate([_joined(factors), words], 2)

    def rows_of(self, panels: Array) -> Array:
        start, end = _FACTORS.get(self.encoding, (0, 1))
        factors, words = jnp.split(panels, [(end - start) * PANEL // 2], 2)
        factors, words = (
            jnp.moveaxis(x.reshape(*x.shape[:2], x.shape[2] // PANEL, PANEL), 3, 1)
            for x in (_split(factors), words)
        )
        parts = [_split(words), factors] if start else [factors, _split(words)]
        return lax.collapse(_split(jnp.concatenate(parts, 3)), 2)

    def unpack(self, packed: Array) -> Array:
        return lax.collapse(self.rows_of(packed), 0, 2)[: self.outputs]
