"""Products with quantized and bfloat16 matrices, which are never expanded whole.

Left to itself XLA writes all the floats to memory and reads them back, at a tenth of the speed of
a float32 product.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._kit.fences import apart
from maxjax._types.quantization import QuantizationEncoding
from maxjax.ops._shared import planes as layout
from maxjax.ops._shared.blocks import FORMATS, GROUP, expand
from maxjax.ops._shared.planes import Encoding
from maxjax.ops._tuned._lowering import lowering
from maxjax.ops._tuned.vector_product import matmul

_MOST_MASKED_ROWS = 4
_CHAINS = 4
_PANEL_ELEMENTS = 2**19
_NARROWEST_PANEL = 128


def _panel_width(rows: Array) -> int:
    return max(_PANEL_ELEMENTS // rows.shape[1] // _NARROWEST_PANEL, 1) * _NARROWEST_PANEL


def _in_panels(rows: Array, outputs: int, product: Callable[[Array, int], Array]) -> Array:
    """Joins `product(start, width)` over the outputs. The last panel overlaps its neighbour."""
    count = -(-outputs // _panel_width(rows))
    width = min(-(-outputs // (16 * count)) * 16, outputs)
    panel = jax.checkpoint(lambda start: product(start, width))  # or a gradient would keep them all

    def step(number: Array, result: Array) -> Array:
        start = jnp.minimum(number * width, outputs - width)
        return lax.dynamic_update_slice_in_dim(result, panel(start), start, 1)

    return lax.fori_loop(0, count, step, jnp.zeros((len(rows), outputs), rows.dtype))


@lowering(lambda rows, matrix, encoding: len(matrix) > _panel_width(rows))
def by_panels_of_blocks(rows: Array, matrix: Array, encoding: QuantizationEncoding) -> Array:
    """Expands a few rows of GGML's blocks at a time."""

    def product(start: Array, width: int) -> Array:
        panel = expand(lax.dynamic_slice_in_dim(matrix, start, width), encoding)
        # Transposing the rows and the result costs less than transposing the panel.
        return lax.optimization_barrier(matmul(panel.astype(rows.dtype), rows.T)).T

    return _in_panels(rows, len(matrix), product)


@lowering(lambda rows, planes, encoding: planes[0].shape[-1] > _panel_width(rows))
@functools.partial(jax.jit, static_argnums=2)  # layers of one shape are traced once
def by_panels(rows: Array, planes: Sequence[Array], encoding: Encoding) -> Array:
    """Expands a few outputs' planes at a time, for a float32 product with many rows."""

    def product(start: Array, width: int) -> Array:
        panel = [lax.dynamic_slice_in_dim(part, start, width, 2) for part in planes]
        return layout.product(rows, panel, encoding)

    return _in_panels(rows, planes[0].shape[-1], product)


@lowering(lambda rows, *_: len(rows) <= _MOST_MASKED_ROWS and rows.dtype == jnp.float32)
@functools.partial(jax.jit, static_argnums=2)
def by_masks(rows: Array, planes: Sequence[Array], encoding: Encoding) -> Array:
    """Reads each word once for each row, and writes only a sum for each group."""

    def product(row: Array) -> Array:
        groups = row.reshape(-1, GROUP)
        sums = _of_codes(groups, planes, encoding) if encoding else _of_halves(groups, planes[0])
        # Without the barrier XLA fuses the loop into the reduction, which it does not vectorize.
        return matmul(jnp.ones(len(sums), jnp.float32), lax.optimization_barrier(sums))

    if len(rows) == 1:
        return product(rows[0])[None]
    # XLA would hoist the unpacking out of this loop, and so expand the whole matrix.
    return lax.map(functools.partial(apart, product), rows)


def _of_codes(x: Array, planes: Sequence[Array], encoding: QuantizationEncoding) -> Array:
    """Unpacks with one AND a weight: `x` is scaled down, in place of shifting each field."""
    words, scales, *minimums = planes
    bits, zero, _ = FORMATS[encoding]
    word_of, field_of = np.divmod(np.arange(GROUP), 32 // bits)
    centres = (layout.sign_bits(encoding)[field_of] - zero).astype(np.float32)

    def prepare(x: Array) -> Array:
        """Returns for each group its scaled inputs, the offset of each part, and the total."""
        offsets = (x * centres).reshape(len(x), len(scales), -1).sum(-1)
        scaled = x * np.exp2(-bits * field_of).astype(np.float32)
        return jnp.concatenate([scaled, offsets, x.sum(-1, keepdims=True)], -1)

    # Fused with these sums, the loop below is cut into steps that each write a whole array.
    inputs = apart(prepare, x)
    masks = ((2**bits - 1) << bits * field_of).astype(np.int32)
    terms = [minimum[0] * inputs[:, -1:] for minimum in minimums]
    for part, elements in enumerate(np.split(np.arange(GROUP), len(scales))):
        products = [
            (words[int(word_of[i])] & masks[i]).astype(jnp.float32) * inputs[:, i, None]
            for i in elements.tolist()
        ]
        terms.append(_in_chains([inputs[:, GROUP + part, None], *products]) * scales[part])
    return functools.reduce(jnp.add, terms)


def _of_halves(x: Array, words: Array) -> Array:
    """A bfloat16 is the high half of a float32."""
    x = lax.optimization_barrier(x)
    halves = (half for word in words for half in (word << 16, word & -(2**16)))
    floats = (lax.bitcast_convert_type(half, jnp.float32) for half in halves)
    return _in_chains([w * x[:, i, None] for i, w in enumerate(floats)])


def _in_chains(terms: Sequence[Array]) -> Array:
    """Adds in several running sums. In a single one each multiply-add waits for the last."""
    chains = (functools.reduce(jnp.add, terms[first::_CHAINS]) for first in range(_CHAINS))
    return functools.reduce(jnp.add, chains)
