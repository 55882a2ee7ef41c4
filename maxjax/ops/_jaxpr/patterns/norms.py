"""Layer norms and RMS norms along the axis that is last in memory."""

import functools

import numpy as np

from maxjax._kit.shapes import is_static
from maxjax.ops import normalization
from maxjax.ops._jaxpr.patterns.matching import COUNT, Formula, match
from maxjax.ops._jaxpr.terms import Term, View, constant


def _mean(x: Formula) -> Formula:
    return "div", ("reduce_sum", x), COUNT


def _square(x: Formula) -> Formula:
    return [("square", x), ("mul", x, x)]


def _scaled(x: Formula, variance: Formula) -> Formula:
    spread = ("add", [variance, ("max", 0.0, variance)], "epsilon")
    factor = ("rsqrt", spread)
    return [("mul", x, [factor, ("mul", factor, "scale")]), ("div", x, ("sqrt", spread))]


_CENTRED = ("sub", "x", _mean("x"))
_VARIANCE: Formula = [
    _mean(_square(_CENTRED)),
    ("sub", _mean(_square("x")), _square(_mean("x"))),
]
_NORMS = {
    "layer_norm": _scaled(_CENTRED, _VARIANCE),
    "rms_norm": _scaled("x", _mean(_square("x"))),
}


def _as_row(x: View) -> View | None:
    rank = len(x.shape)
    return x.picked([rank - 1]) if set(x.varying) <= {rank - 1} else None


def _norm(y: View) -> View | None:
    if y.dtype != np.float32 or not is_static(width := y.shape[-1]):
        return None
    for kind, formula in _NORMS.items():
        for found in match(y, formula):
            ones, zeros = (constant(np.full(width, n, y.dtype)) for n in (1, 0))
            scale = _as_row(found["scale"]) if "scale" in found else ones
            if scale and (epsilon := found["epsilon"].scalar or 0) > 0:
                record = functools.partial(getattr(normalization, kind), epsilon=epsilon)
                operands = [found["x"], scale, *[zeros] * (kind == "layer_norm")]
                return Term(kind, y.shape, y.dtype, record, operands).whole
    return None


def _with_parameter(y: View) -> View | None:
    """Makes a scale or a shift that follows a norm one of its operands."""
    for kind, position, neutral in (("mul", 1, [1, 0]), ("add", 2, [0])):
        for found in match(y, (kind, "norm", "row")):
            norm, row = found["norm"].term, _as_row(found["row"])
            if norm.kind not in _NORMS or found["norm"] != norm.whole or not row:
                continue
            rest = [x.term.constant for x in norm.operands[position:]]
            pairs = zip(rest, neutral, strict=False)
            if rest and all(x is not None and (np.asarray(x) == n).all() for x, n in pairs):
                operands = [*norm.operands[:position], row, *norm.operands[position + 1 :]]
                return Term(norm.kind, norm.shape, norm.dtype, norm.record, operands).whole
    return None


PATTERNS = [_norm, _with_parameter]
