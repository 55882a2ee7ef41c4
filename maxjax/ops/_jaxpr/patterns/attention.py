"""Attention: a product of values with the softmax of a scaled, biased or masked product."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxjax._kit.dtypes import is_float
from maxjax._kit.op import Spec
from maxjax._kit.shapes import is_static
from maxjax.ops import comparisons, logic, reductions
from maxjax.ops._jaxpr.building import cast, reduce, select
from maxjax.ops._jaxpr.patterns.matching import match
from maxjax.ops._jaxpr.terms import View, call, constant, merged, pointwise, split
from maxjax.ops.attention import scaled_dot_product_attention

# A hidden key with a score below this gets a weight of exactly 0, beside any score of a seen one.
_HIDING_SCORE = -1e8
_BOOL = np.dtype(bool)


class _Scores(NamedTuple):
    """`query · key * scale`, and then a mask or a bias. The factors' last axis is summed over.

    Attributes:
        hidden_score: What the mask puts in place of a score.
    """

    query: View
    key: View
    scale: float
    mask: View | None = None
    hidden_score: float = -math.inf


def attention(weights: View, values: View, summed: Sequence[int]) -> View | None:
    """Returns the product of two views of one shape along `summed`, if it is attention."""
    if weights.term.kind == "cast" and weights.dtype.itemsize > 1:
        weights = weights.operand(0)  # the op rounds its result to 16 bits instead
    if (
        weights.term.kind != "softmax"
        or tuple(weights.axes[i] for i in summed) != weights.term.axes
    ):
        return None
    if not (is_float(values.dtype) and (scores := _scores(weights.operand(0), summed[0]))):
        return None
    query, key, (keys,), depth = scores.query, scores.key, summed, len(weights.shape)
    rows = [axis for axis in query.varying if axis not in (*key.varying, *values.varying)]
    dims = [axis for axis in values.varying if axis not in weights.varying]
    others = (*query.varying, *weights.varying, *values.varying)
    batch = [axis for axis in dict.fromkeys(others) if axis not in (*rows, *dims, keys, depth)]
    # The last axis that all share is the heads, and a second axis of queries is a group of them.
    heads = [axis for axis in batch[-1:] if is_static(query.shape[axis])]
    batch, length, group = batch[: len(batch) - len(heads)], rows[:1], rows[1:]
    are_static = all(is_static(query.shape[axis]) for axis in (*group, *dims, depth))
    if keys in query.varying or keys not in key.varying or not are_static:
        return None
    operands = [
        merged(query, batch, length, [*heads, *group], [depth]),
        merged(key, batch, [keys], heads, [depth]),
        merged(values, batch, [keys], heads, dims),
    ]
    if scores.mask:
        operands.append(_merged_mask(scores.mask, batch, [*heads, *group], length, [keys]))

    def record(query: object, key: object, value: object, mask: object = None) -> object:
        return scaled_dot_product_attention(query, key, value, mask=mask, scale=scores.scale)

    result = Spec((*operands[0].shape[:3], operands[2].shape[3]), values.dtype)
    shape = tuple(1 if axis == keys else size for axis, size in enumerate(weights.shape))
    y = split(call(record, result, *operands), shape, batch, length, [*heads, *group], dims)
    return _where_nothing_is_seen(y, scores, values, keys) if scores.mask else y


def _uncast(x: View) -> View:
    """Looks past a cast that loses nothing."""
    source = x.operand(0) if x.term.kind == "cast" else x
    return source if is_float(source.dtype) and 1 < source.dtype.itemsize < x.dtype.itemsize else x


def _unscaled(x: View) -> tuple[View, float]:
    for kind, power in (("mul", 1), ("div", -1)):
        for found in match(x := _uncast(x), (kind, "x", "factor")):
            if (factor := found["factor"].scalar) and math.isfinite(factor):
                inner, scale = _unscaled(found["x"])
                return inner, scale * factor**power
    return x, 1.0


def _scores(x: View, keys: int) -> _Scores | None:
    x = _uncast(x)
    for found in match(x, [("select", "keep", "x", "fill"), ("select", "hide", "fill", "x")]):
        fill = found["fill"].scalar
        if fill is not None and fill <= _HIDING_SCORE and (scores := _products(found["x"], keys)):
            keep = found.get("keep") or pointwise("not", logic.logical_not, _BOOL, found["hide"])
            return scores._replace(mask=keep, hidden_score=fill)
    for found in match(x, ("add", "x", "bias")):
        if scores := _products(found["x"], keys):
            return scores._replace(mask=found["bias"])
    return _products(x, keys)


def _products(x: View, keys: int) -> _Scores | None:
    x, scale = _unscaled(x)
    labels = x.term.axes  # of its factors' axes: one of its own, or below 0 if it is summed over
    if x.term.kind != "dot" or sum(label < 0 for label in labels) != 2:
        return None
    places = [len(x.shape) if label < 0 else x.axes.index(label) for label in labels]
    lhs, rhs = x.term.operands
    shape = *x.shape, lhs.shape[places.index(len(x.shape))]
    lhs, rhs = (
        lhs.placed(places[: len(lhs.shape)], shape),
        rhs.placed(places[len(lhs.shape) :], shape),
    )
    (lhs, left), (rhs, right) = map(_unscaled, (lhs, rhs))
    query, key = sorted((lhs, rhs), key=lambda factor: keys in factor.varying)
    return _Scores(query, key, scale * left * right)


def _merged_mask(mask: View, *groups: Sequence[int]) -> View:
    """Leaves it broadcast along the groups in which it does not vary."""
    return merged(mask, *(group if set(group) & set(mask.varying) else [] for group in groups))


def _where_nothing_is_seen(y: View, scores: _Scores, values: View, keys: int) -> View:
    """The op gives such a query zeros, where equal scores give it the mean, and -inf gives NaN."""
    assert scores.mask is not None
    is_seen, unseen = scores.mask, constant(math.nan, y.dtype)
    if is_seen.dtype != _BOOL:
        is_seen = pointwise(
            "ne", comparisons.not_equal, _BOOL, is_seen, constant(-math.inf, is_seen.dtype)
        )
    if math.isfinite(scores.hidden_score):
        unseen = cast(reduce("mean", reductions.mean, values, [keys]), y.dtype)
    sees_any = reduce("reduce_or", reductions.any, is_seen, [keys])
    return select(sees_any, y, unseen)
