"""Sorting, selecting and searching. In all of them NaN is the largest value, and -0.0 is 0.0."""

import jax.numpy as jnp
from jax import Array, lax

from maxjax._dispatch.define import composite, op_with
from maxjax._kit.choices import check_choice
from maxjax._kit.dtypes import at_least_float32, check_real, index_dtype, is_float, promote
from maxjax._kit.op import Spec
from maxjax._kit.padding import is_padded, last_in_order, lowest, true_shape, true_size, with_tail
from maxjax._kit.roles import Exact, Operand, Size
from maxjax._kit.shapes import at_most, check_axis, check_rank, is_static, is_tensor
from maxjax._kit.sizes import with_size
from maxjax._kit.traits import SIZED, Parallel
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Length
from maxjax.errors import ShapeError
from maxjax.ops._shared.sharding import partitioned, splits, without
from maxjax.ops._tuned.ordering import argsort_by_radix, top_k_by_blocks


@op_with(axes=SIZED, index_bound=lambda x, ascending, axis: x.shape[axis])
def argsort(x: Operand, ascending: bool = True, *, axis: int = -1) -> Array:
    """Returns the int64 indices that sort `x` along an axis.

    Equal elements keep their order in both directions. NaN counts as the largest value.

    Example:
        >>> F.argsort(jnp.array([1, 3, 1, 2]), ascending=False).tolist()
        [1, 3, 0, 2]
    """
    check_real(x=x)
    axis = check_axis(axis, x.ndim)
    return _order(_tail_last(x, axis, ascending), axis, ascending)


@op_with(axes=SIZED)
def sort(x: Operand, axis: int = -1, *, ascending: bool = True) -> Array:
    """Returns the elements of `x` in order along an axis. `argsort` gives their indices.

    NaN counts as the largest value.

    Example:
        >>> F.sort(jnp.array([1, 3, 1, 2]), ascending=False).tolist()
        [3, 2, 1, 1]
    """
    check_real(x=x)
    axis = check_axis(axis, x.ndim)
    order = _order(lax.stop_gradient(_tail_last(x, axis, ascending)), axis, ascending)
    return partitioned(without(x, [axis]), jnp.take_along_axis, x, order, axis)


def _tail_last(x: Array, axis: int, ascending: bool) -> Array:
    """Fills an axis's padding so that it sorts after the data.

    Of equal elements the first comes first, so a tail that ties still follows the data.
    """
    if not is_padded((shape := true_shape(x))[axis]):
        return x
    x = at_least_float32(x)
    return with_tail(x, (last_in_order if ascending else lowest)(x.dtype), [axis], shape)


@argsort_by_radix
def _order(x: Array, axis: int, ascending: bool) -> Array:
    return jnp.argsort(at_least_float32(x), axis, descending=not ascending).astype(index_dtype())


def _selection_rule(input: Shaped, k: Length, axis: int = -1) -> list[Spec]:
    check_real(input=input)
    axis = check_axis(axis, len(input.shape))
    size = input.shape[axis]
    if not (at_most(0, k) and at_most(k, size)):
        raise ShapeError(f"k must be between 0 and {size}, the size of axis {axis}, got {k}.")
    shape = with_size(input.shape, axis, k)
    return [Spec(shape, input.dtype), Spec(shape, index_dtype())]


_selection = op_with(
    rule=_selection_rule, axes=SIZED, index_bound=lambda input, k, axis: input.shape[axis]
)


@_selection
def top_k(input: Operand, k: Size, axis: int = -1) -> list[Array]:
    """Returns the `k` largest elements along an axis, largest first, and their int64 indices.

    Of equal elements the one with the lower index comes first. NaN counts as the largest value.

    Raises:
        ShapeError: If the axis has fewer than `k` elements.

    Example:
        >>> values, indices = F.top_k(jnp.array([1, 7, 3, 7]), 3)
        >>> values.tolist(), indices.tolist()
        ([7, 7, 3], [1, 3, 2])
    """
    return _select(input, k, axis, largest=True)


@_selection
def bottom_k(input: Operand, k: Size, axis: int = -1) -> list[Array]:
    """Returns the `k` smallest elements along an axis, smallest first, and their int64 indices.

    Ties, NaN and errors are as in `top_k`.

    Example:
        >>> values, indices = F.bottom_k(jnp.array([4, 1, 3, 1]), 3)
        >>> values.tolist(), indices.tolist()
        ([1, 1, 3], [1, 3, 2])
    """
    return _select(input, k, axis, largest=False)


def _select(input: Array, k: int, axis: int, *, largest: bool) -> list[Array]:
    _selection_rule(input, k, axis)
    keys = jnp.moveaxis(_tail_last(input, axis, not largest), axis, -1)
    k = min(int(k), keys.shape[-1]) if is_padded(k) else k
    indices = jnp.moveaxis(_best(keys, k, largest), -1, axis)
    values = jnp.take_along_axis(input, indices, axis, mode="promise_in_bounds")
    return [values, indices.astype(index_dtype())]


@top_k_by_blocks
def _best(x: Array, k: int, largest: bool) -> Array:
    return lax.top_k(_ranking_keys(lax.stop_gradient(x), largest), k)[1]


def _ranking_keys(x: Array, largest: bool) -> Array:
    """Returns keys that `lax.top_k` ranks in the wanted order."""
    if not is_float(x.dtype):
        return x if largest else ~x  # -x would misplace unsigned values and the lowest integer
    # It orders floats by their bits, which tell -0.0 from 0.0 and put NaN at either end by sign.
    keys = at_least_float32(x if largest else -x)
    nan = jnp.nan if largest else -jnp.nan
    return jnp.where(jnp.isnan(keys), nan, jnp.where(keys == 0, 0, keys))


@composite
def searchsorted(boundaries: Operand, x: Operand, *, side: str = "left") -> Array:
    """Returns where each element of `x` would go among sorted boundaries, as int64.

    Args:
        boundaries: A vector or a list, in ascending order, which is not checked.
        side: Whether an element goes to the "left" or the "right" of boundaries equal to it.

    Example:
        >>> F.searchsorted([0, 10], jnp.array([-1, 0, 5, 10]), side="right").tolist()
        [0, 1, 1, 2]
    """
    search = _search_tensor if is_tensor(boundaries) else _search_list
    return search(boundaries, x, side)


@op_with(name="searchsorted", widens=True, axes=SIZED)
def _search_tensor(boundaries: Operand, x: Operand, side: str) -> Array:
    return _search(boundaries, x, side)


@op_with(name="searchsorted", axes=Parallel(exact="boundaries"))
def _search_list(boundaries: Exact, x: Exact, side: str) -> Array:
    check_real(boundaries=boundaries)
    if is_float(x.dtype):  # so that a boundary written as 0.1 equals a float32 0.1
        boundaries = boundaries.astype(at_least_float32(x).dtype)
    return _search(boundaries, x, side)


def _search(boundaries: Array, x: Array, side: str) -> Array:
    check_real(boundaries=boundaries, x=x)
    check_rank(1, boundaries=boundaries)
    check_choice("side", side, ("left", "right"))
    (count,) = true_shape(boundaries)
    boundaries, x = promote(at_least_float32(boundaries), at_least_float32(x))
    if is_static(count) and not is_padded(count):
        return partitioned(splits(x), jnp.searchsorted, boundaries, x, side).astype(index_dtype())
    return _search_unsized(boundaries, jnp.asarray(true_size(count), index_dtype()), x, side)


def _search_unsized(boundaries: Array, count: Array, x: Array, side: str) -> Array:
    """Bisects boundaries whose number is symbolic, which `jnp.searchsorted` cannot."""

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        position, remaining = state
        stride = (remaining + 1) // 2
        boundary = boundaries[position + stride - 1]
        passes = (boundary <= x) | jnp.isnan(x)
        if side == "left":
            passes &= (boundary != x) & ~jnp.isnan(boundary)
        passes &= position + stride <= count
        return jnp.where(passes, position + stride, position), remaining - stride

    start = jnp.zeros_like(x, index_dtype())
    return lax.while_loop(lambda state: state[1] > 0, advance, (start, count))[0]
