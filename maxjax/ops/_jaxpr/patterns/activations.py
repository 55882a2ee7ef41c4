"""Softmax, and the bias and the activations that a product's kernel applies itself."""

import functools
import math
from collections.abc import Callable, Sequence

from maxjax.ops import activations, arithmetic, normalization
from maxjax.ops._jaxpr.patterns.matching import Formula, match
from maxjax.ops._jaxpr.terms import View, along, merged, pointwise, reshape


def _product(*factors: Formula) -> Formula:
    """Three factors, grouped in any way."""
    return [("mul", factors[i], ("mul", factors[i - 1], factors[i - 2])) for i in range(3)]


def _over_root_two(x: Formula) -> Formula:
    return [("mul", x, math.sqrt(0.5)), ("div", x, math.sqrt(2))]


_CUBIC = ("add", "x", ("mul", 0.044715, ("integer_pow 3", "x")))
_TWICE_PHI: Formula = [
    ("erfc", _over_root_two(("neg", "x"))),
    ("add", 1.0, ("erf", _over_root_two("x"))),
]
_NEARLY = ("add", 1.0, ("tanh", ("mul", math.sqrt(2 / math.pi), _CUBIC)))
_ACTIVATIONS: list[tuple[Formula, Callable[..., object]]] = [
    (("mul", "x", ("logistic", "x")), activations.silu),
    ([_product(0.5, "x", _TWICE_PHI), ("div", ("mul", "x", _TWICE_PHI), 2.0)], activations.gelu),
    (_product(0.5, "x", _NEARLY), functools.partial(activations.gelu, approximate="tanh")),
]


def _activation(y: View) -> View | None:
    for formula, op in _ACTIVATIONS:
        for found in match(y, formula):
            return pointwise("activation", op, y.dtype, found["x"])
    return None


_LARGEST: Formula = ("reduce_max", "x")
_WEIGHTS: Formula = ("exp", ("sub", "x", [("stop_gradient", _LARGEST), _LARGEST]))


def _softmax(y: View) -> View | None:
    def record(x: object, axis: Sequence[int]) -> object:
        return normalization.softmax(x, axis[0])

    # JAX adds up 16-bit floats in float32.
    total: Formula = [("reduce_sum", _WEIGHTS), ("cast", ("reduce_sum", ("cast", _WEIGHTS)))]
    for axis in y.varying:
        for found in match(y, ("div", _WEIGHTS, total), axis):
            return along("softmax", record, found["x"], [axis], reduces=False)
    return None


def _bias_of_heads(y: View) -> View | None:
    """Adds a bias of several axes before a product's outputs are split into them."""
    for found in match(y, ("add", "split", "bias")):
        parts, bias = found["split"], found["bias"]
        if parts.term.kind != "reshape" or parts != parts.term.whole or bias.term.constant is None:
            continue
        product = parts.term.operands[0]
        rank = len(product.shape) - 1
        is_split = product.term.kind == "weighted" and product.shape[:rank] == y.shape[:rank]
        if is_split and min(bias.varying, default=rank) >= rank:
            row = merged(bias, *[[]] * rank, range(rank, len(y.shape)))
            return reshape(pointwise("add", arithmetic.add, y.dtype, product, row), y.shape)
    return None


PATTERNS = [_activation, _softmax, _bias_of_heads]
