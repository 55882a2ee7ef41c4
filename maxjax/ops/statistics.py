"""Reductions whose result is a float: spreads, norms and the like."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._dispatch.define import op_with
from maxjax._kit.dtypes import allowed_dtype, as_float, at_least_float32, check_real, is_inexact
from maxjax._kit.padding import true_size
from maxjax._kit.roles import Axes, Operand
from maxjax._kit.traits import SIZED, Mixes
from maxjax.errors import ArgumentError
from maxjax.ops._shared.reducing import Reduction, countable, divide


@op_with(axes=Mixes("axis", -math.inf), rowwise=True)
def logsumexp(x: Operand, axis: Axes = -1, *, keepdims: bool = True) -> Array:
    """Returns `log(sum(exp(x)))` without overflow, over axes as in `sum`.

    It is -inf where there are no elements, or all are -inf. The gradient with respect to an
    element of -inf is 0, in such a row too.

    Example:
        >>> F.logsumexp(jnp.array([1000.0, -jnp.inf])).tolist()
        [1000.0]
    """
    check_real(x=x)
    reduction = Reduction(x, axis, keepdims)
    x = as_float(x)
    wide = at_least_float32(x)
    peak = jnp.max(lax.stop_gradient(wide), reduction.axes, keepdims=True, initial=-math.inf)
    peak = jnp.where(jnp.isfinite(peak), peak, 0)
    total = reduction.sum(jnp.exp(wide - peak))
    return reduction.finish(_flat_at_zero(jnp.log, total) + peak, x.dtype)


@op_with(axes=SIZED, rowwise=True)
def var(x: Operand, axis: Axes = -1, *, keepdims: bool = True, ddof: float = 0) -> Array:
    """Returns the variance over axes as in `sum`. That of equal values is 0, and of none NaN.

    Args:
        ddof: The squared deviations of n elements are divided by `n - ddof`.

    Example:
        >>> F.var(jnp.array([1.0, 3.0, 5.0]), ddof=1).tolist()
        [4.0]
    """
    reduction = Reduction(x, axis, keepdims)
    return reduction.finish(_variance(x, reduction, ddof), as_float(x).dtype)


@op_with(axes=SIZED, rowwise=True)
def std(x: Operand, axis: Axes = -1, *, keepdims: bool = True, ddof: float = 0) -> Array:
    """Returns the square root of `var`. Where that is 0, so is the gradient.

    Example:
        >>> F.std(jnp.array([1.0, 3.0, 5.0]), ddof=1).tolist()
        [2.0]
    """
    reduction = Reduction(x, axis, keepdims)
    deviation = _flat_at_zero(jnp.sqrt, _variance(x, reduction, ddof))
    return reduction.finish(deviation, as_float(x).dtype)


def _variance(x: Array, reduction: Reduction, ddof: float) -> Array:
    check_real(x=x)
    # Large integers that are close together would be equal in float32.
    x = at_least_float32(x) if is_inexact(x.dtype) else x.astype(allowed_dtype(np.float64))
    squares = reduction.sum(jnp.square(x - reduction.centre(x)))
    return divide(squares, jnp.maximum(jnp.asarray(true_size(reduction.count), x.dtype) - ddof, 0))


@op_with(axes=SIZED, rowwise=True)
def vector_norm(x: Operand, axis: Axes = -1, *, keepdims: bool = True, ord: float = 2) -> Array:
    """Returns `sum(abs(x) ** ord) ** (1 / ord)`, over axes as in `sum`.

    The result is real, and entrywise over several axes: it is never a matrix norm. The gradient
    with respect to a zero element is 0.

    Args:
        ord: Any number. 0 counts the nonzero elements; inf and -inf give the largest and the
            smallest magnitude.

    Example:
        >>> F.vector_norm(jnp.array([3.0, -4.0])).tolist()
        [5.0]
    """
    reduction = Reduction(x, axis, keepdims)
    x = as_float(x)
    return reduction.finish(_norm(at_least_float32(x), reduction, ord), x.real.dtype)


@op_with(axes=SIZED)
def normalize(x: Operand, axis: Axes = -1, *, ord: float = 2, epsilon: float = 1e-12) -> Array:
    """Returns `x / max(vector_norm(x, axis, ord=ord), epsilon)`: vectors of length 1, or zeros.

    It computes in float32 at least.

    Example:
        >>> F.normalize(jnp.array([[1.0, -3.0], [0.0, 0.0]]), ord=1).tolist()
        [[0.25, -0.75], [0.0, 0.0]]
    """
    if not epsilon >= 0:
        raise ArgumentError(f"epsilon must be 0 or more, got {epsilon}.")
    reduction = Reduction(x, axis, keepdims=True)
    x = as_float(x)
    wide = at_least_float32(x)
    norm = _norm(wide, reduction, ord).astype(wide.real.dtype)
    return (wide / jnp.where(norm < epsilon, epsilon, norm)).astype(x.dtype)


def _norm(x: Array, reduction: Reduction, order: float) -> Array:
    if order == 0:
        return reduction.sum(countable(x != 0))
    if order == 2:
        return _flat_at_zero(jnp.sqrt, reduction.sum((x * x.conj()).real))
    magnitudes = _flat_at_zero(jnp.abs, x)
    if order == 1:
        return reduction.sum(magnitudes)

    choose, start = (jnp.max, 0) if order > 0 else (jnp.min, math.inf)
    dominant = reduction.extreme(choose, magnitudes, start)
    if math.isinf(order):
        return dominant
    # In units of the dominant element, no power overflows.
    unit = lax.stop_gradient(jnp.where((dominant > 0) & (dominant < math.inf), dominant, 1))
    total = reduction.sum(_flat_at_zero(lambda ratio: ratio**order, magnitudes / unit))
    return unit * _flat_at_zero(lambda power: power ** (1 / order), total)


def _flat_at_zero(function: Callable[[Array], Array], x: Array) -> Array:
    """Applies a function that has no derivative at 0, and gives it the gradient 0 there."""
    at_zero = function(jnp.zeros((), x.dtype))
    return jnp.where(x == 0, at_zero, function(jnp.where(x == 0, 1, x)))


@op_with(axes=SIZED)
def zero_fraction(x: Operand, axis: Axes = -1, *, keepdims: bool = True) -> Array:
    """Returns the share of elements that are 0 as float32, over axes as in `sum`.

    That of no elements is NaN.

    Example:
        >>> F.zero_fraction(jnp.array([0, 7, 0, 0])).tolist()
        [0.75]
    """
    reduction = Reduction(x, axis, keepdims)
    zeros = reduction.sum(countable(x == 0))
    return divide(zeros.astype(jnp.float32), reduction.count).reshape(reduction.shape)
