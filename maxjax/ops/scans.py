"""Running sums, products and maxima along an axis."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._dispatch.define import op_with
from maxjax._kit.dtypes import at_least_float32, check_real, is_float
from maxjax._kit.padding import lowest
from maxjax._kit.roles import Operand
from maxjax._kit.shapes import check_axis
from maxjax._kit.traits import Mixes
from maxjax.ops._shared.reducing import countable, running_products, shifted, to_accumulate
from maxjax.ops._shared.sharding import partitioned, without
from maxjax.ops._tuned.cumsum import by_blocks
from maxjax.ops._tuned.float32_scan import in_float32

_Accumulate = Callable[..., Array]  # called as `lax.cumsum` is


@op_with(axes=Mixes("axis", 0))
def cumsum(x: Operand, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Array:
    """Returns running totals along an axis, in the shape and dtype of `x`. Bools give int64.

    On a CPU, float32 accumulates in float64. On a GPU, and where 64-bit types are off, its error
    grows no faster than the logarithm of the length.

    Args:
        exclusive: Leave each element out of its own total.
        reverse: Run from the last element to the first.

    Example:
        >>> F.cumsum(jnp.array([1, 2, 3]), exclusive=True).tolist()
        [0, 1, 3]
    """
    return _scan(lax.cumsum, 0, x, axis, exclusive, reverse)


@op_with(axes=Mixes("axis", 1))
def cumprod(x: Operand, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Array:
    """Returns running products along an axis. The arguments and dtypes are those of `cumsum`.

    Example:
        >>> F.cumprod(jnp.array([2, 3, 4]), reverse=True).tolist()
        [24, 12, 4]
    """
    return _scan(running_products, 1, x, axis, exclusive, reverse)


def _scan(
    accumulate: _Accumulate, identity: int, x: Array, axis: int, exclusive: bool, reverse: bool
) -> Array:
    axis = check_axis(axis, x.ndim)
    x = countable(x)
    running = _running(x, accumulate, axis, reverse)
    # Taking x back out would fail at infinities, and at zeros in a product.
    return shifted(running, axis, reverse, identity) if exclusive else running


@in_float32
@by_blocks
def _running(x: Array, accumulate: _Accumulate, axis: int, reverse: bool) -> Array:
    return accumulate(to_accumulate(x), axis, reverse=reverse).astype(x.dtype)


@op_with(axes=Mixes("axis", lowest))
def cummax(x: Operand, axis: int = -1, *, reverse: bool = False) -> Array:
    """Returns the largest element so far along an axis, in the shape and dtype of `x`.

    From a NaN on, the result is NaN. Of equal elements the latest gets the gradient.

    Args:
        reverse: Run from the last element to the first.

    Example:
        >>> F.cummax(jnp.array([1, 3, 2, 4])).tolist()
        [1, 3, 3, 4]
    """
    check_real(x=x)
    axis = check_axis(axis, x.ndim)
    if not is_float(x.dtype):
        numbers = x.astype(jnp.uint8) if x.dtype == jnp.bool_ else x
        return lax.cummax(numbers, axis, reverse).astype(x.dtype)
    wide = at_least_float32(x)
    return partitioned(without(x, [axis]), _maxima, wide, axis, reverse).astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _maxima(x: Array, axis: int, reverse: bool) -> Array:
    # XLA's vectorized maximum may drop a NaN.
    met_nan = lax.cummax(jnp.isnan(x).astype(jnp.uint8), axis, reverse)
    return jnp.where(met_nan, jnp.nan, lax.cummax(x, axis, reverse))


@_maxima.defjvp
def _maxima_jvp(
    axis: int, reverse: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), maxima = primals, _maxima(*primals, axis, reverse)
    own = lax.broadcasted_iota(jnp.int32, x.shape, axis)
    latest, none = (lax.cummin, jnp.iinfo(jnp.int32).max) if reverse else (lax.cummax, 0)
    sources = latest(jnp.where((x == maxima) | jnp.isnan(x), own, none), axis, reverse)
    return maxima, jnp.take_along_axis(tangents[0], sources, axis)
