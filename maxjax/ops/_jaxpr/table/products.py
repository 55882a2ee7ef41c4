"""`dot_general`: a product with a weight, attention, or else an einsum."""

import string
from collections.abc import Sequence

from jax import lax

from maxjax._kit.dtypes import is_float
from maxjax._kit.op import Spec
from maxjax._types.dim import names_in
from maxjax.ops import einsum, products
from maxjax.ops._jaxpr.building import cast
from maxjax.ops._jaxpr.equations import Equation, entry
from maxjax.ops._jaxpr.patterns.attention import attention
from maxjax.ops._jaxpr.terms import Term, Unsupported, View, call, merged, split, varying_along

_Pair = tuple[Sequence[int], Sequence[int]]


@entry("dot_general")
def _dot_general(
    equation: Equation,
    lhs: View,
    rhs: View,
    dimension_numbers: tuple[_Pair, _Pair],
    precision: object,
    **_: object,
) -> View:
    is_rounded = isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    if is_rounded or equation.dtype == bool or 0 in (*lhs.shape, *rhs.shape):
        raise Unsupported
    lhs, rhs = _in_one_frame(lhs, rhs, *dimension_numbers)
    rank = len(equation.shape)
    summed = [axis for axis in lhs.varying if axis >= rank]
    result = attention(lhs, rhs, summed) or attention(rhs, lhs, summed)
    if result is None:
        x, weight = sorted((lhs, rhs), key=_likeness_to_a_weight)
        if not (is_float(weight.dtype) and weight.dtype.itemsize <= equation.dtype.itemsize):
            weight = cast(weight, equation.dtype)
        x = cast(x, equation.dtype)  # a narrower weight is promoted to that, and can be packed
        is_matrix = set(x.varying) & set(weight.varying) == set(summed) != set(weight.varying)
        is_weighted = summed and is_matrix and _likeness_to_a_weight(weight)[0]
        result = _weighted(x, weight, summed) if is_weighted else _contraction(x, weight, rank)
    return cast(result.picked(range(rank)), equation.dtype)


def _in_one_frame(lhs: View, rhs: View, summed: _Pair, batch: _Pair) -> list[View]:
    """Gives both operands the axes of the result, and then those that are summed over."""
    operands = [varying_along(x, axes) for x, axes in zip((lhs, rhs), summed, strict=True)]
    left, right = (
        [axis for axis in range(len(x.shape)) if axis not in (*summed[side], *batch[side])]
        for side, x in enumerate(operands)
    )
    orders = (
        [*batch[0], *left, *[None] * len(right), *summed[0]],
        [*batch[1], *[None] * len(left), *right, *summed[1]],
    )
    shape = [rhs.shape[b] if a is None else lhs.shape[a] for a, b in zip(*orders, strict=True)]  # type: ignore[index]
    return [x.picked(order, shape) for x, order in zip(operands, orders, strict=True)]


def _likeness_to_a_weight(x: View) -> tuple[int, int]:
    """A tensor that the function is given may be a module's parameter, or a layer of a scan."""
    is_given = x.term.kind == "input" and not names_in(x.term.shape)
    return 2 if x.term.constant is not None else int(is_given), -len(x.varying)


def _weighted(x: View, weight: View, summed: Sequence[int]) -> View:
    summed = [axis for axis in x.varying if axis in summed]
    rows = [[axis] for axis in x.varying if axis not in summed]
    outputs = [axis for axis in weight.varying if axis not in summed]
    factors = merged(x, *rows, summed), merged(weight, summed, outputs)
    result = Spec((*factors[0].shape[:-1], factors[1].shape[1]), x.dtype)
    return split(call(products.matmul, result, *factors, kind="weighted"), x.shape, *rows, outputs)


def _contraction(lhs: View, rhs: View, rank: int) -> View:
    shared = [axis for axis in lhs.varying if axis in rhs.varying and axis < rank]
    kept = [*dict.fromkeys(axis for axis in (*shared, *lhs.varying, *rhs.varying) if axis < rank)]
    letters = (
        "".join(string.ascii_letters[i] for i in x) for x in (lhs.varying, rhs.varying, kept)
    )
    formula = "{},{}->{}".format(*letters)
    term = Term(
        "dot",
        tuple(lhs.shape[axis] for axis in kept),
        lhs.dtype,
        lambda *tensors: einsum.einsum(formula, *tensors),
        [x.picked(x.varying) for x in (lhs, rhs)],
        axes=tuple(kept.index(i) if i in kept else -1 - i for i in (*lhs.varying, *rhs.varying)),
    )
    return term.whole.placed(kept, lhs.shape)
