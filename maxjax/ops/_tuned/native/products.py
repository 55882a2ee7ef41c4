"""Products and convolutions with packed weights, and what is done to their results at once.

%3 = matmul(%0, %1)
%4 = add(%3, %2)
%5 = relu(%4)                 %5 = product(%0, %1 packed, %2, actions=[ADD, RELU])
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from maxjax._ir.program import Literal, Use
from maxjax._ir.rules import Rule, Site
from maxjax._kit.dtypes import common_dtype
from maxjax._kit.op import Op, Spec
from maxjax._kit.padding import bucket_shape, is_padded, true_shape
from maxjax._kit.roles import Exact, Exacts, Ints
from maxjax._kit.traits import SIZED, Arguments
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Length
from maxjax._types.quantization import QuantizationEncoding
from maxjax.ops import activations, arithmetic, convolution, products, quantized
from maxjax.ops._shared.conv_plan import ConvPlan, check_operands, make_plan
from maxjax.ops._shared.sliding import SlidingWindow
from maxjax.ops._tuned.native.calling import (
    FLOATS,
    as_counts,
    call_handler,
    kernels_for,
    run_kernel,
    true_images,
    true_rows,
    with_tails,
)
from maxjax.ops._tuned.native.codes import ENCODINGS, Action
from maxjax.ops._tuned.native.layouts import BlockPanels, FloatPanels, Panels

# With fewer outputs most of a panel is idle, and a smaller matrix does not repay its packing.
_FEWEST_OUTPUTS = 8
_SMALLEST_MATRIX = 1024


@dataclass(frozen=True)
class Product:
    """A call of a kernel, but for its arrays.

    Attributes:
        plan: That of a convolution, or None for a product with a matrix.
        actions: What is done to the result, in order. Those that need an operand take the next.
    """

    kernels: str
    layout: Panels
    dtype: np.dtype
    plan: ConvPlan | None = None
    actions: tuple[Action, ...] = ()

    def __str__(self) -> str:
        return f"[{', '.join(action.name for action in self.actions)}]"


def _result_type(
    x: Shaped, packed: Shaped, operands: object, product: Product, bias: object
) -> Spec:
    if (plan := product.plan) is None:
        return Spec((*x.shape[:-1], product.layout.outputs), product.dtype)
    filter = Spec(product.layout.shape, product.dtype)
    check_operands(plan, x, filter, None)
    return Spec(plan.result_shape(x, filter), product.dtype)


def _channel_axis(product: Product, rank: int) -> int:
    return product.plan.channel_axis if product.plan else rank - 1


def _product(
    x: Exact, packed: Exact, operands: Exacts, product: Product, bias: Exact | None = None
) -> Array:
    """`bias` is a convolution's own, which lies along the channels wherever those are."""
    result, axis = _result_type(x, packed, operands, product, bias), _channel_axis(product, x.ndim)
    if bias is not None:
        operands = [bias.astype(product.dtype).reshape(-1, *[1] * (x.ndim - 1 - axis)), *operands]
        product = dataclasses.replace(product, actions=(Action.ADD, *product.actions))
    pixels = [size for i, size in enumerate(true_shape(x)) if i != axis]
    shape = [size for i, size in enumerate(bucket_shape(result.shape)) if i != axis]
    outputs, rank = product.layout.outputs, x.ndim  # a closure over `x` would leak its tracer
    if product.plan:  # the kernel takes images, which may be one pixel high
        counts = true_images(pixels, _windows(product))
        taken, given = ((n[0], *[1] * (3 - len(n)), *n[1:]) for n in (bucket_shape(pixels), shape))
    else:
        (batch, length), counts = true_rows(pixels)
        taken = given = batch, 1, length
        if not isinstance(product.layout, BlockPanels):  # its rows are one line of pixels
            counts = as_counts(counts[0], 1, counts[1], 1, counts[1])

    def as_rows(operand: Array) -> Array:
        operand = jnp.moveaxis(operand[(None,) * (rank - operand.ndim)], axis, -1)
        operand = jnp.broadcast_to(operand, (*operand.shape[:-1], outputs))
        return operand.astype(jnp.float32).reshape(-1, outputs)

    def kernel(x: Array, counts: Array, packed: Array, *operands: Array) -> Array:
        images = jnp.moveaxis(x, axis, -1).astype(jnp.float32).reshape(*taken, x.shape[axis])
        y = _call_kernel(
            product, (*given, outputs), images, counts, packed, *map(as_rows, operands)
        )
        return jnp.moveaxis(y.reshape(*shape, outputs), -1, axis).astype(product.dtype)

    masked = [i for i in range(1, rank) if i != axis] if product.plan and is_padded(*pixels) else []

    def body(x: Array, counts: Array, *others: Array) -> Array:
        return _by_bodies(product, with_tails(x, 0, masked, counts) if masked else x, *others)

    return run_kernel(kernel, body, result, x, counts, packed, *operands)


def _windows(product: Product) -> list[SlidingWindow]:
    own = product.plan.windows(Spec(product.layout.shape, product.dtype)) if product.plan else []
    return [*[SlidingWindow(1)] * (2 - len(own)), *own]


def _call_kernel(product: Product, shape: Sequence[Length], x: Array, *others: Array) -> Array:
    """`x` and the result, whose `shape` is given, are images with their channels last."""
    layout, actions = product.layout, [action.value for action in product.actions]
    if isinstance(layout, BlockPanels):
        options = {"encoding": ENCODINGS.index(layout.encoding), "actions": actions}
        shape = shape[0], *shape[2:]
        return call_handler(
            "multiply_quantized", product.kernels, shape, x[:, 0], *others, **options
        )
    windows = _windows(product)
    geometry = [number for window in windows for number in window[:4]]
    options = {"geometry": geometry, "by_squares": _suits_winograd(windows, shape, x, others[1])}
    return call_handler("convolve", product.kernels, shape, x, *others, actions=actions, **options)


def _suits_winograd(
    windows: Sequence[SlidingWindow], shape: Sequence[Length], x: Array, packed: Array
) -> bool:
    """The batch has no say, so that an image gets the same bits in any."""
    is_usual = [window[:3] for window in windows] == [(3, 1, 1)] * 2 and packed.dtype == jnp.float32
    return is_usual and min(x.shape[3], shape[3]) >= 32 and min(shape[1:3]) >= 10


_gelu = inspect.unwrap(activations.gelu)
_ACTIVATIONS: dict[Action, Callable[[Array], Array]] = {
    Action.RELU: inspect.unwrap(activations.relu),
    Action.SILU: lambda x: inspect.unwrap(activations.silu)(x, beta=jnp.ones((), x.dtype)),
    Action.GELU: _gelu,
    Action.GELU_TANH: functools.partial(_gelu, approximate="tanh"),
}
_ARITHMETIC = {Action.ADD: arithmetic.add, Action.MULTIPLY: arithmetic.mul}


def _by_bodies(product: Product, x: Array, packed: Array, *operands: Array) -> Array:
    """Runs the ops that the kernel stands for."""
    layout, rest = product.layout, iter(operands)
    weight = layout.unpack(packed)
    if product.plan:
        y = convolution.apply_plan(product.plan, x, weight, None)
    elif isinstance(layout, BlockPanels):
        y = quantized.QMATMUL.function(x, weight, layout.encoding)
    else:
        assert isinstance(layout, FloatPanels)
        y = inspect.unwrap(products.tensordot)(x, weight, (-1, layout.axes[1]))
    for action in product.actions:
        if action in _ARITHMETIC:
            y = inspect.unwrap(_ARITHMETIC[action])(y, next(rest))
        else:
            y = _ACTIVATIONS[action](y)
    return y


PRODUCT = Op(
    _product, "product", _result_type, SIZED, rowwise=True, takes_panels=True, skips_padding=True
)


def _first_call(
    site: Site, x: Use, weight: Use, layout: Panels, plan: ConvPlan | None = None
) -> Arguments | None:
    kernels, found = kernels_for(site), site.weight(weight)
    if not (kernels and found and x.dtype in FLOATS and layout.outputs >= _FEWEST_OUTPUTS):
        return None
    if math.prod(layout.shape) < (1 if plan else _SMALLEST_MATRIX):
        return None
    product = Product(kernels, layout, site.node.outputs[0].dtype, plan)
    return {"x": x, "packed": site.packed(found.value, layout), "operands": (), "product": product}


def _times_matrix(site: Site, x: Use, matrix: Use, axis: int) -> Arguments | None:
    """The last axis of `x` meets this axis of the matrix."""
    weight = site.weight(matrix)
    if weight is None or len(matrix.shape) != 2 or matrix.dtype not in FLOATS:
        return None
    inputs = axis % 2 ^ weight.is_transposed
    layout = FloatPanels(tuple(map(int, weight.value.shape)), (1 - inputs, inputs))
    return _first_call(site, x, matrix, layout)


def _tensordot(site: Site, lhs: Use, rhs: Use, axes: int | Sequence[Ints]) -> Arguments | None:
    left, right = products.paired_axes(axes, len(lhs.shape), len(rhs.shape))
    return _times_matrix(site, lhs, rhs, right[0]) if left == (len(lhs.shape) - 1,) else None


def _qmatmul(site: Site, lhs: Use, rhs: Use, encoding: QuantizationEncoding) -> Arguments | None:
    if (weight := site.weight(rhs)) is None or weight.is_transposed:
        return None
    return _first_call(site, lhs, rhs, BlockPanels(tuple(map(int, rhs.shape)), encoding))


def _convolution(
    site: Site, x: Use, filter: Use, bias: Use | None, **options: Ints
) -> Arguments | None:
    plan = make_plan(len(x.shape) - 2, **options)  # type: ignore[arg-type]
    if plan.groups != 1 or filter.dtype not in FLOATS or not site.weight(filter):
        return None
    if bias is not None and common_dtype(x, filter) != site.node.outputs[0].dtype:
        return None
    *others, outputs = plan.filter_axes
    layout = FloatPanels(tuple(map(int, filter.shape)), (outputs, *others))
    call = _first_call(site, x, filter, layout, plan)
    return call and {**call, "bias": bias}


def _followed_by(call: Arguments, action: Action, *operand: Use) -> Arguments:
    product = dataclasses.replace(call["product"], actions=(*call["product"].actions, action))
    return {**call, "operands": (*call["operands"], *operand), "product": product}


def _call_behind(site: Site, y: Use) -> Arguments | None:
    """Returns the call that gives `y`, if the node changes neither its shape nor its dtype."""
    # float16 has to overflow where the op that it stands for would.
    is_kept = (y.shape, y.dtype) == site.node.outputs[0].type[:2] and y.dtype != jnp.float16
    return site.made_by(y, PRODUCT) if is_kept else None


def _with_operand(action: Action, site: Site, lhs: Use, rhs: Use) -> Arguments | None:
    for y, operand in ((rhs, lhs), (lhs, rhs)):
        if (call := _call_behind(site, y)) is None or operand.dtype != y.dtype:
            continue
        shape = (1,) * (len(y.shape) - len(operand.shape)) + operand.shape
        axis = _channel_axis(call["product"], len(shape))
        is_bias = all(size == 1 for i, size in enumerate(shape) if i != axis)
        if is_bias or shape == y.shape:
            return _followed_by(call, action, operand)
    return None


def _with_activation(
    action: Action, site: Site, x: Use, approximate: str = "none", beta: Use | None = None
) -> Arguments | None:
    is_plain = beta is None or (isinstance(beta, Literal) and beta.evaluate().tolist() == 1)
    if not is_plain or approximate == "quick" or (call := _call_behind(site, x)) is None:
        return None
    return _followed_by(call, Action.GELU_TANH if approximate == "tanh" else action)


RULES = [
    Rule([products.matmul], lambda site, lhs, rhs: _times_matrix(site, lhs, rhs, 0), PRODUCT),
    Rule([products.tensordot], _tensordot, PRODUCT),
    Rule([quantized.QMATMUL], _qmatmul, PRODUCT),
    Rule([convolution.conv1d, convolution.conv2d], _convolution, PRODUCT),
]
# These go on from a call of the kernel.
FOLLOWING_RULES = [
    Rule([arithmetic.add], functools.partial(_with_operand, Action.ADD), PRODUCT),
    Rule([arithmetic.mul], functools.partial(_with_operand, Action.MULTIPLY), PRODUCT),
    Rule([activations.relu], functools.partial(_with_activation, Action.RELU), PRODUCT),
    Rule([activations.silu], functools.partial(_with_activation, Action.SILU), PRODUCT),
    Rule([activations.gelu], functools.partial(_with_activation, Action.GELU), PRODUCT),
]
