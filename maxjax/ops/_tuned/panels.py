"""Products with a quantized matrix that is never expanded whole.

Left to itself XLA writes all the floats to memory and reads them back, at a tenth of the speed of
a float32 product.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.dtypes import at_least_float32
from maxjax._types.quantization import QuantizationEncoding
from maxjax.ops._shared.blocks import expand
from maxjax.ops._tuned._lowering import lowering
from maxjax.ops._tuned.vector_product import matmul

_PANEL_ELEMENTS = 2**19
_NARROWEST_PANEL = 128


def _panel_width(rows: Array) -> int:
    return max(_PANEL_ELEMENTS // rows.shape[1] // _NARROWEST_PANEL, 1) * _NARROWEST_PANEL


def in_panels(rows: Array, outputs: int, matrix: Callable[[Array, int], Array]) -> Array:
    """Returns `rows @ whole.T`, where `matrix(start, count)` gives some rows of the whole."""
    rows, count = at_least_float32(rows), -(-outputs // _panel_width(rows))
    width = min(-(-outputs // (16 * count)) * 16, outputs)

    @jax.checkpoint  # or a gradient would keep every panel
    def product(start: Array) -> Array:
        # Transposing the rows and the result costs less than transposing the panel.
        return lax.optimization_barrier(matmul(matrix(start, width).astype(rows.dtype), rows.T)).T

    def step(number: Array, result: Array) -> Array:
        start = jnp.minimum(number * width, outputs - width)  # the last overlaps its neighbour
        return lax.dynamic_update_slice_in_dim(result, product(start), start, 1)

    return lax.fori_loop(0, count, step, jnp.zeros((rows.shape[0], outputs), rows.dtype))


@lowering(lambda rows, matrix, encoding: len(matrix) > _panel_width(rows))
def by_panels(rows: Array, matrix: Array, encoding: QuantizationEncoding) -> Array:
    """Expands a few rows of GGML's blocks at a time."""

    def part(start: Array, count: int) -> Array:
        return expand(lax.dynamic_slice_in_dim(matrix, start, count), encoding)

    return in_panels(rows, len(matrix), part)
