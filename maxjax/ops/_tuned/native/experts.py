"""`grouped_matmul` with packed weights: a product for each expert that has rows."""

import jax
import jax.numpy as jnp
from jax import Array

from maxjax._ir.program import Use, Value
from maxjax._ir.rules import Rule, Site
from maxjax._kit.op import Op, Spec
from maxjax._kit.roles import DTypeLike, Exact, Indices
from maxjax._kit.shapes import broadcast_shapes
from maxjax._kit.traits import Arguments, Sized
from maxjax._types.arrays import Shaped
from maxjax._types.quantization import EncodingLike, QuantizationEncoding
from maxjax.ops._tuned.native.calling import FLOATS, call_handler, kernels_for, run_kernel
from maxjax.ops._tuned.native.codes import ENCODINGS
from maxjax.ops._tuned.native.layouts import BlockPanels, FloatPanels, Panels
from maxjax.ops.experts import by_expert, grouped_matmul, grouped_products, in_first_order


def _result_type(
    x: Shaped, packed: Shaped, experts: Shaped, layout: Panels, dtype: DTypeLike, kernels: str
) -> Spec:
    return Spec((*broadcast_shapes(x=x.shape[:-1], experts=experts.shape), layout.outputs), dtype)


def _grouped(
    x: Exact, packed: Exact, experts: Indices, layout: Panels, dtype: DTypeLike, kernels: str
) -> Array:
    result = _result_type(x, packed, experts, layout, dtype, kernels)
    if 0 in result.shape:
        return jnp.zeros(result.shape, dtype)
    rows, order, counts = by_expert(x, experts, packed.shape[0])
    encoding = layout.encoding if isinstance(layout, BlockPanels) else None
    shape = rows.shape[0], layout.outputs

    def kernel(rows: Array, counts: Array, packed: Array) -> Array:
        arrays = rows.astype(jnp.float32), counts, packed
        code = -1 if encoding is None else ENCODINGS.index(encoding)
        return call_handler("multiply_groups", kernels, shape, *arrays, encoding=code).astype(dtype)

    def body(rows: Array, counts: Array, packed: Array) -> Array:
        weights = jax.vmap(layout.unpack)(packed)
        is_transposed = isinstance(layout, FloatPanels) and layout.axes[0] == 1
        return grouped_products(rows, counts, weights.mT if is_transposed else weights, encoding)

    products = run_kernel(kernel, body, Spec(shape, dtype), rows, counts, packed)
    return in_first_order(products, order, counts).reshape(result.shape)


def _of_weights(
    site: Site, x: Use, weights: Use, experts: Use, encoding: EncodingLike | None
) -> Arguments | None:
    (source, axes), kernels = site.viewed(weights), kernels_for(site)
    if not (kernels and isinstance(source, Value) and source in site.weights and x.dtype in FLOATS):
        return None
    if axes not in ((0, 1, 2), (0, 2, 1)) or len(source.shape) != 3 or 0 in source.shape:
        return None
    shape, is_transposed = tuple(map(int, source.shape[1:])), axes[1] == 2
    layout: Panels
    if encoding is None and source.dtype in FLOATS:
        layout = FloatPanels(shape, (1, 0) if is_transposed else (0, 1))
    elif encoding is not None and not is_transposed:
        layout = BlockPanels(shape, QuantizationEncoding(encoding))
    else:
        return None
    operands = {"x": x, "packed": site.packed(source, layout, 1), "experts": experts}
    return {**operands, "layout": layout, "dtype": site.node.outputs[0].dtype, "kernels": kernels}


_GROUPED = Op(_grouped, "grouped_matmul", _result_type, Sized(exact="packed"), takes_panels=True)
RULES = [Rule([grouped_matmul], _of_weights, _GROUPED)]
