"""Running sums and products along an axis."""

from collections.abc import Callable

from jax import Array, lax

from maxjax._dispatch.define import op_with
from maxjax._kit.roles import Operand
from maxjax._kit.shapes import check_axis
from maxjax._kit.traits import Mixes
from maxjax.ops._shared.reducing import countable, running_products, shifted, to_accumulate
from maxjax.ops._tuned.cumsum import by_blocks

_Accumulate = Callable[..., Array]  # called as `lax.cumsum` is


@op_with(axes=Mixes("axis", 0))
def cumsum(x: Operand, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Array:
    """Returns running totals along an axis, in the shape and dtype of `x`. Bools give int64.

    float32 accumulates in float64. Where 64-bit types are off, its error grows no faster than
    the logarithm of the length.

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


@by_blocks
def _running(x: Array, accumulate: _Accumulate, axis: int, reverse: bool) -> Array:
    return accumulate(to_accumulate(x), axis, reverse=reverse).astype(x.dtype)
