"""Products with a quantized matrix that is never expanded whole.

Left to itself XLA writes all the floats to memory and reads them back. On a CPU that runs at a
tenth of the speed of a float32 product.
"""

import functools
from collections.abc import Callable

import jax
from jax import Array, lax

from maxjax._kit.dtypes import at_least_float32
from maxjax._kit.shapes import is_static
from maxjax._types.quantization import QuantizationEncoding
from maxjax.ops._shared.blocks import expand
from maxjax.ops._tuned import tensor_cores
from maxjax.ops._tuned._lowering import lowering, map_batched
from maxjax.ops._tuned.stepping import can_step_over, even_width, in_parts
from maxjax.ops._tuned.vector_product import matmul

_PANEL_ELEMENTS = 2**19
_GPU_PANEL_BYTES = 2**23  # cuBLAS may take 32 MiB beside it
_NARROWEST_PANEL = 128


def _panel_width(rows: Array, elements: int = _PANEL_ELEMENTS) -> int:
    return max(elements // rows.shape[1] // _NARROWEST_PANEL, 1) * _NARROWEST_PANEL


def in_panels(rows: Array, outputs: int, matrix: Callable[[Array, int], Array]) -> Array:
    """Returns `rows @ whole.T`, where `matrix(start, count)` gives some rows of the whole."""
    rows, width = at_least_float32(rows), even_width(outputs, _panel_width(rows))

    def product(start: Array) -> Array:
        # Transposing the rows and the result costs less than transposing the panel.
        return lax.optimization_barrier(matmul(matrix(start, width).astype(rows.dtype), rows.T)).T

    return in_parts(product, width, outputs)


@lowering(lambda rows, matrix, encoding: len(matrix) > _panel_width(rows))
def by_panels(rows: Array, matrix: Array, encoding: QuantizationEncoding) -> Array:
    """Expands a few rows of GGML's blocks at a time."""

    def part(start: Array, count: int) -> Array:
        return expand(lax.dynamic_slice_in_dim(matrix, start, count), encoding)

    return in_panels(rows, len(matrix), part).astype(rows.dtype)


def _gpu_panel_width(rows: Array, matrix: Array) -> int:
    # Slices of a matrix that `jit` may have sharded would gather it.
    if not can_step_over(rows, matrix) or jax.typeof(matrix).sharding.mesh.auto_axes:
        return matrix.shape[0]
    elements = _GPU_PANEL_BYTES // tensor_cores.as_factor(rows).dtype.itemsize
    return even_width(len(matrix), _panel_width(rows, elements))


def _suits_gpu(rows: Array, matrix: Array, encoding: QuantizationEncoding) -> bool:
    return tensor_cores.is_half(rows.dtype) or _gpu_panel_width(rows, matrix) != matrix.shape[0]


@lowering(_suits_gpu, platform="cuda", any_arrays=True)
def by_gpu_panels(rows: Array, matrix: Array, encoding: QuantizationEncoding) -> Array:
    """Expands wider panels, and beside 16-bit rows rounds them to that dtype."""
    width, factor = _gpu_panel_width(rows, matrix), tensor_cores.as_factor(rows).dtype
    dtype, outputs = rows.dtype, matrix.shape[0]

    def times(rows: Array, matrix: Array, width: int = width) -> Array:
        def product(start: Array) -> Array:
            part = matrix if width == outputs else lax.dynamic_slice_in_dim(matrix, start, width)
            panel = expand(part, encoding).astype(factor)
            return tensor_cores.einsum("ri,oi->ro", rows.astype(factor), panel).astype(dtype)

        return in_parts(product, width, outputs)

    # For one row XLA expands the blocks inside one kernel, and stores none. `vmap` makes it many.
    fused = jax.custom_batching.custom_vmap(lambda rows, matrix: times(rows, matrix, outputs))
    fused.def_vmap(functools.partial(map_batched, times))
    is_one_row = is_static(rows.shape[0]) and len(rows) == 1
    linear = jax.custom_jvp(lambda rows, matrix: (fused if is_one_row else times)(rows, matrix))

    @linear.defjvp
    def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
        """A gradient adds up the panels' terms in the dtype in which the rows enter the loop."""
        (rows, matrix), tangent = primals, at_least_float32(tangents[0])
        _, slope = jax.jvp(lambda x: times(x, matrix), [at_least_float32(rows)], [tangent])
        return linear(rows, matrix), slope

    return linear(rows, matrix)
