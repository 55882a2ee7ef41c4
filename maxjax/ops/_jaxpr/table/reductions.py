"""Primitives that combine or order the elements along some axes."""

from collections.abc import Callable, Sequence

import numpy as np

from maxjax._dispatch.handles import Handle
from maxjax._kit.dtypes import is_complex, is_float
from maxjax._kit.shapes import is_static
from maxjax._types.dim import Length
from maxjax.ops import gathering, ordering, reductions, scans
from maxjax.ops._jaxpr.building import reduce
from maxjax.ops._jaxpr.equations import Equation, entry
from maxjax.ops._jaxpr.table.elementwise import apply
from maxjax.ops._jaxpr.terms import Unsupported, View, along, call, call_for_several

_REDUCTIONS: dict[str, Callable[..., object]] = {
    "reduce_sum": reductions.sum,
    "reduce_prod": reductions.prod,
    "reduce_max": reductions.max,
    "reduce_min": reductions.min,
    "reduce_and": reductions.all,
    "reduce_or": reductions.any,
}
_SCANS: dict[str, Callable[..., object]] = {
    "cumsum": scans.cumsum,
    "cumprod": scans.cumprod,
    "cummax": scans.cummax,
}


@entry(*_REDUCTIONS)
def _reduce(equation: Equation, x: View, axes: Sequence[int], **_: object) -> View:
    is_bitwise = equation.name in ("reduce_and", "reduce_or") and x.dtype != bool
    is_extreme = equation.name in ("reduce_max", "reduce_min")
    if is_bitwise or (is_extreme and (0 in x.shape or is_complex(x.dtype))):
        raise Unsupported
    result = reduce(equation.name, _REDUCTIONS[equation.name], x, axes)
    return result.picked(axis for axis in range(len(x.shape)) if axis not in axes)


@entry("argmax", "argmin")
def _locate(equation: Equation, x: View, axes: Sequence[int], **_: object) -> View:
    locate = reductions.argmax if equation.name == "argmax" else reductions.argmin
    return call(locate, equation.result, x, axis=axes[0], keepdims=False)


def mirrored(x: View) -> View:
    """Reverses the order of all numbers, which negating the lowest integer would not."""
    return apply("neg" if is_float(x.dtype) else "not", x.dtype, x)


@entry(*_SCANS, "cummin")
def _accumulate(equation: Equation, x: View, axis: int, reverse: bool, name: str = "") -> View:
    name = name or equation.name
    if is_complex(x.dtype) and name in ("cummax", "cummin"):
        raise Unsupported
    if name == "cummin":
        return mirrored(_accumulate(equation, mirrored(x), axis, reverse, "cummax"))

    def record(tensor: object, axis: Sequence[int]) -> object:
        return _SCANS[name](tensor, axis[0], reverse=reverse)

    return x if x.shape[axis] == 1 else along(name, record, x, [axis], reduces=False)


@entry("sort")
def _sort(
    equation: Equation, *operands: View, dimension: int, num_keys: int, **_: object
) -> list[View]:
    if any(is_complex(x.dtype) for x in operands[:num_keys]):
        raise Unsupported

    def record(*tensors: Handle) -> Sequence[object]:
        if len(tensors) == 1:
            return [ordering.sort(tensors[0], dimension)]
        rows: Sequence[object] = tensors
        for key in reversed(range(num_keys)):  # each sort keeps the order of equal elements
            order = ordering.argsort(rows[key], axis=dimension)
            rows = [gathering.take_along_axis(x, order, dimension) for x in rows]
        return rows

    return call_for_several(record, equation.results, *operands)


@entry("top_k")
def _top_k(equation: Equation, x: View, k: Length, axis: int = -1, **_: object) -> list[View]:
    if not is_static(k) or x.dtype == np.bool_:
        raise Unsupported
    return call_for_several(lambda tensor: ordering.top_k(tensor, k, axis), equation.results, x)
