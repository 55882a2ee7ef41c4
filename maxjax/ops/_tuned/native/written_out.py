"""Gives the attention kernel what a model spells out, with its heads before its length.

    %3 = matmul(%0, %1)
    %4 = mul(%3, 0.125)
    %5 = add(%4, %mask)
    %6 = softmax(%5, axis=-1)
    %7 = matmul(%6, %2)         %7 = attention(%0, %1, %2, %mask, scale=0.125)

The scale and the mask are optional, and `where(%mask, %4, -inf)` may take the sum's place.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from maxjax._ir.program import Literal, Use
from maxjax._ir.rules import Rule, Site
from maxjax._kit.op import Op, Spec
from maxjax._kit.padding import known_as, true_shape, with_tail
from maxjax._kit.roles import Exact, Mask
from maxjax._kit.shapes import is_static
from maxjax._kit.traits import SIZED, Arguments
from maxjax._types.arrays import Shaped
from maxjax.ops._tuned.native.attention import Axes, as_it_lies, plain_attention, size_along
from maxjax.ops._tuned.native.calling import kernels_for
from maxjax.ops.arithmetic import add, div, mul
from maxjax.ops.logic import where
from maxjax.ops.normalization import softmax
from maxjax.ops.products import matmul

_FLOAT32: np.dtype = np.dtype(np.float32)
_FLOOR = np.finfo(np.float32).min / 2  # the kernel's, for a bias


def _result_type(
    query: Shaped,
    key: object,
    value: Shaped,
    mask: object,
    key_axes: Axes,
    value_axes: Axes,
    *_: object,
) -> Spec:
    return Spec((*query.shape[:3], size_along(value.shape, value_axes[3])), _FLOAT32)


def _attention(
    query: Exact,
    key: Exact,
    value: Exact,
    mask: Mask | None,
    key_axes: Axes,
    value_axes: Axes,
    scale: float,
    kernels: str,
) -> Array:
    batch, heads, length, dim = true_shape(query)
    query = known_as(query.swapaxes(1, 2), (batch, length, heads, dim))
    operands = query, key, value, None if mask is None else _as_written(mask)
    result = plain_attention(*operands, key_axes, value_axes, _FLOAT32, False, scale, kernels)
    return result.swapaxes(1, 2)


def _as_written(mask: Array) -> Array:
    """Returns a bias with the NaNs of the ops, where the kernel would hide a key or give zeros."""
    if mask.dtype == jnp.bool_:
        is_hidden = ~with_tail(mask, False, [-1])
        bias = jnp.where(is_hidden, -jnp.inf, jnp.float32(0))
    else:  # -inf stays below any finite bias, but no longer hides a score that is NaN
        is_hidden = jnp.isneginf(with_tail(mask, -math.inf, [-1]))
        bias = jnp.where(is_hidden, _FLOOR, jnp.maximum(mask, _FLOOR / 2))
    return jnp.where(is_hidden.all(-1, keepdims=True), jnp.nan, bias)


def _number(x: Use) -> float:
    """Returns a scalar literal's value, and NaN for anything else."""
    return float(x.evaluate()) if isinstance(x, Literal) and not x.shape else math.nan


def _scaled_product(site: Site, scores: Use) -> tuple[Arguments, float] | None:
    """Returns the arguments of the `matmul` behind some scores, and the factor between them."""
    factors = [(scores, 1.0)]
    if call := site.made_by(scores, mul):
        factors = [(call["lhs"], _number(call["rhs"])), (call["rhs"], _number(call["lhs"]))]
    elif call := site.made_by(scores, div):
        factors = [(call["lhs"], 1 / (_number(call["rhs"]) or math.nan))]
    for x, factor in factors:
        if 1e-30 < abs(factor) < 1e30 and (product := site.made_by(x, matmul)):
            return product, factor
    return None


def _unmasked(site: Site, scores: Use) -> list[tuple[Use, Use | None]]:
    """Returns each way to read some scores as others and a mask."""
    pairs, dtype = [], _FLOAT32
    if call := site.made_by(scores, add):
        pairs = [(call["lhs"], call["rhs"]), (call["rhs"], call["lhs"])]
    elif call := site.made_by(scores, where):
        is_hidden, dtype = _number(call["y"]) == -math.inf, np.dtype(bool)
        pairs = [(call["x"], call["condition"])] if is_hidden else []
    masked = [(x, m) for x, m in pairs if x.shape == scores.shape and m.shape and m.dtype == dtype]
    return [(scores, None), *masked]


def _suits(query: Use, key: Use, value: Use) -> bool:
    if any(x.dtype != _FLOAT32 or len(x.shape) != 4 for x in (query, key, value)):
        return False
    batch, heads, _, dim = query.shape
    are_static = all(is_static(size) and size > 0 for size in (heads, dim, value.shape[3]))
    return are_static and key.shape[:2] == value.shape[:2] in ((batch, heads), (batch, 1))


def _spelled_out(site: Site, lhs: Use, rhs: Use) -> Arguments | None:
    weights, kernels = site.made_by(lhs, softmax), kernels_for(site)
    if not (kernels and weights and weights["axis"] in (-1, 3) and lhs.dtype == _FLOAT32):
        return None
    for scores, mask in _unmasked(site, weights["value"]):
        if (found := _scaled_product(site, scores)) is None:
            continue
        (query, key), scale = found[0].values(), found[1]
        if not _suits(query, key, rhs):
            continue
        (key, (b, h, d, t)), (value, axes) = as_it_lies(site, key), as_it_lies(site, rhs)
        views = {"key_axes": (b, t, h, d), "value_axes": tuple(axes[i] for i in (0, 2, 1, 3))}
        operands = {"query": query, "key": key, "value": value, "mask": mask}
        return {**operands, **views, "scale": scale, "kernels": kernels}
    return None


_ATTENTION = Op(_attention, "attention", _result_type, SIZED, rowwise=True, skips_padding=True)
RULES = [Rule([matmul], _spelled_out, _ATTENTION)]
