"""Sums, extremes and counts over axes."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._dispatch.define import composite, op_with
from maxjax._kit.dtypes import as_float, at_least_float32, check_real, index_dtype, is_integer
from maxjax._kit.op import Spec
from maxjax._kit.padding import (
    highest,
    known_as,
    lowest,
    reshaped,
    tail_first,
    true_shape,
    with_tail,
)
from maxjax._kit.roles import Axes, Operand, Sizes
from maxjax._kit.shapes import as_size, is_static, show
from maxjax._kit.sizes import check_not_negative
from maxjax._kit.traits import SIZED, Mixes
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Length
from maxjax.errors import ShapeError
from maxjax.ops._shared.reducing import Reduction, countable, integer_mean, product_of
from maxjax.ops._shared.sharding import partitioned, splits
from maxjax.ops._tuned.ordering import argmax_by_blocks
from maxjax.ops.arithmetic import elementwise_max, elementwise_min


@op_with(axes=SIZED, rowwise=True)
def sum(x: Operand, axis: Axes = -1, *, keepdims: bool = True) -> Array:
    """Adds up elements in the dtype of `x`. Bools are counted, as int64.

    Every reduction takes these two arguments, and by default keeps the axis that it reduces.

    Args:
        axis: One axis, a tuple of them, or None for all. `()` reduces nothing.
        keepdims: Leave each reduced axis in the result, with size 1. For `axis=None` the shape is
            `[1]`, or `[]` without `keepdims`.

    Example:
        >>> F.sum(jnp.array([[1, 2], [3, 4]])).tolist()
        [[3], [7]]
    """
    reduction = Reduction(x, axis, keepdims)
    x = countable(x)
    return reduction.finish(reduction.sum(at_least_float32(x)), x.dtype)


@op_with(axes=Mixes("axis", 1), rowwise=True)
def prod(x: Operand, axis: Axes = -1, *, keepdims: bool = True) -> Array:
    """Multiplies elements in the dtype of `x`, or int64 for bools, over axes as in `sum`.

    Example:
        >>> F.prod(jnp.array([[1, 2], [3, 4]]), axis=None).tolist()
        [24]
    """
    reduction = Reduction(x, axis, keepdims)
    if jnp.iscomplexobj(x):  # an infinity times 1 + 0j has a NaN part, so the ones go first
        x = tail_first(x, reduction.axes)
    x = countable(x)
    kept = [split for axis, split in enumerate(splits(x)) if axis not in reduction.axes]
    products = partitioned(kept, product_of, at_least_float32(x), reduction.axes)
    return reduction.finish(products, x.dtype)


@op_with(axes=SIZED, rowwise=True)
def mean(x: Operand, axis: Axes = -1, *, keepdims: bool = True) -> Array:
    """Averages elements in the dtype of `x`, or float32 for bools, over axes as in `sum`.

    The mean of integers is rounded toward zero, and never overflows. The mean of nothing is NaN,
    or 0 for integers.

    Example:
        >>> F.mean(jnp.array([[1.0, 2.0], [3.0, 4.0]]), axis=0, keepdims=False).tolist()
        [2.0, 3.0]
    """
    reduction = Reduction(x, axis, keepdims)
    if is_integer(x.dtype):
        return reduction.finish(integer_mean(x, reduction.sum, reduction.count), x.dtype)
    x = as_float(x)
    return reduction.finish(reduction.mean(at_least_float32(x)), x.dtype)


@composite
def max(
    x: Operand, y: Operand | None = None, /, axis: Axes = -1, *, keepdims: bool = True
) -> Array:
    """Returns the largest element over axes as in `sum`, or the larger of `x` and `y`. NaN wins.

    Args:
        y: Makes the call elementwise. So `F.max(x, 1)` compares with 1: write `axis=1` to reduce.

    Raises:
        ShapeError: If a reduced axis is empty.

    Example:
        >>> F.max(jnp.array([[1, 5], [4, 2]]), axis=0).tolist()
        [[4, 5]]
    """
    return _max(x, axis, keepdims) if y is None else elementwise_max(x, y)


@composite
def min(
    x: Operand, y: Operand | None = None, /, axis: Axes = -1, *, keepdims: bool = True
) -> Array:
    """Returns the smallest element over axes as in `sum`, or the smaller of `x` and `y`. NaN wins.

    Args:
        y: Makes the call elementwise. So `F.min(x, 1)` compares with 1: write `axis=1` to reduce.

    Raises:
        ShapeError: If a reduced axis is empty.

    Example:
        >>> F.min(jnp.array([1, 5, 4]), 3).tolist()
        [1, 3, 3]
    """
    return _min(x, axis, keepdims) if y is None else elementwise_min(x, y)


@op_with(axes=SIZED, rowwise=True)
def _max(x: Operand, axis: Axes, keepdims: bool) -> Array:
    return _extreme(jnp.max, x, Reduction(x, axis, keepdims))


@op_with(axes=SIZED, rowwise=True)
def _min(x: Operand, axis: Axes, keepdims: bool) -> Array:
    return _extreme(jnp.min, x, Reduction(x, axis, keepdims))


def _check_choosable(x: Array, reduction: Reduction) -> None:
    check_real(x=x)
    if reduction.count == 0:
        raise ShapeError(f"x has no elements along axes {list(reduction.axes)} to choose from.")


def _extreme(choose: Callable[..., Array], x: Array, reduction: Reduction) -> Array:
    _check_choosable(x, reduction)
    return reduction.finish(reduction.extreme(choose, at_least_float32(x)), x.dtype)


def _searched_size(x: Shaped, axis: Axes, keepdims: bool) -> Length | None:
    return x.shape[axis] if isinstance(axis, int) else None


@op_with(axes=SIZED, rowwise=True, index_bound=_searched_size)
def argmax(x: Operand, axis: Axes = -1, *, keepdims: bool = True) -> Array:
    """Returns the int64 index of the first largest element, or of the first NaN.

    Over several axes, given as in `sum`, it indexes their row-major flattening.

    Raises:
        ShapeError: If a reduced axis is empty.

    Example:
        >>> F.argmax(jnp.array([[1, 5, 5], [4, 2, 0]])).tolist()
        [[1], [0]]
    """
    return _index_of_extreme(lax.argmax, x, Reduction(x, axis, keepdims))


@op_with(axes=SIZED, rowwise=True, index_bound=_searched_size)
def argmin(x: Operand, axis: Axes = -1, *, keepdims: bool = True) -> Array:
    """Returns the int64 index of the first smallest element, or of the first NaN.

    Over several axes, given as in `sum`, it indexes their row-major flattening.

    Raises:
        ShapeError: If a reduced axis is empty.

    Example:
        >>> F.argmin(jnp.array([[1, 5, 5], [4, 2, 0]]), axis=None).tolist()
        [5]
    """
    return _index_of_extreme(lax.argmin, x, Reduction(x, axis, keepdims))


def _index_of_extreme(locate: Callable[..., Array], x: Array, reduction: Reduction) -> Array:
    _check_choosable(x, reduction)
    axes = reduction.axes
    first = axes[0] if axes else 0
    before = x.shape[:first]
    after = [size for axis, size in enumerate(x.shape) if axis > first and axis not in axes]
    adjacent = jnp.moveaxis(at_least_float32(x), axes, range(first, first + len(axes)))
    known_as(adjacent, (*before, *(true_shape(x)[axis] for axis in axes), *after))
    merged = reshaped(adjacent, (*before, reduction.count, *(after if axes else x.shape)))
    merged = with_tail(merged, (lowest if locate is lax.argmax else highest)(merged.dtype))
    return _locate(merged, locate, first, index_dtype()).reshape(reduction.shape)


@argmax_by_blocks
def _locate(x: Array, locate: Callable[..., Array], axis: int, dtype: np.dtype) -> Array:
    return locate(x, axis, dtype)


@op_with(axes=Mixes("axis", 1), rowwise=True)
def all(x: Operand, axis: Axes = -1, *, keepdims: bool = True) -> Array:
    """Returns whether every element is nonzero, over axes as in `sum`. NaN is nonzero.

    Example:
        >>> F.all(jnp.array([[1, 2], [3, 0]])).tolist()
        [[True], [False]]
    """
    check_real(x=x)
    reduction = Reduction(x, axis, keepdims)
    return jnp.all(x.astype(bool), reduction.axes).reshape(reduction.shape)


@op_with(axes=Mixes("axis", 0), rowwise=True)
def any(x: Operand, axis: Axes = -1, *, keepdims: bool = True) -> Array:
    """Returns whether some element is nonzero, over axes as in `sum`. NaN is nonzero.

    Example:
        >>> F.any(jnp.array([[0, 2], [0, 0]])).tolist()
        [[True], [False]]
    """
    check_real(x=x)
    reduction = Reduction(x, axis, keepdims)
    return jnp.any(x.astype(bool), reduction.axes).reshape(reduction.shape)


@op_with(axes=SIZED, rowwise=True)
def count_nonzero(x: Operand, axis: Axes = -1, *, keepdims: bool = True) -> Array:
    """Counts the nonzero elements as int64, over axes as in `sum`. NaN is nonzero.

    Example:
        >>> F.count_nonzero(jnp.array([[0, 2], [3, 4]])).tolist()
        [[1], [2]]
    """
    reduction = Reduction(x, axis, keepdims)
    return reduction.sum(countable(x != 0)).reshape(reduction.shape)


def _sum_to_shape_rule(x: Shaped, shape: tuple[Length, ...]) -> Spec:
    if len(shape) > len(x.shape):
        raise ShapeError(f"shape {show(shape)} has more axes than x, which has {len(x.shape)}.")
    check_not_negative(shape=shape)
    for size, target in zip(x.shape[len(x.shape) - len(shape) :], shape, strict=True):
        left_over = as_size(size if target == 0 else size % target)
        if is_static(left_over) and left_over:
            raise ShapeError(
                f"each size in shape {show(shape)} must divide that of x, "
                f"but {size} is not a multiple of {target}."
            )
    return Spec(shape, index_dtype() if x.dtype == jnp.bool_ else x.dtype)


def _summed_in_blocks(x: Shaped, shape: tuple[Length, ...]) -> object:
    facing = zip(reversed(x.shape), reversed(shape), strict=False)
    return tuple((size, target) for size, target in facing if target not in (1, size))


@op_with(rule=_sum_to_shape_rule, axes=Mixes(None, 0, exact=_summed_in_blocks))
def sum_to_shape(x: Operand, shape: Sizes) -> Array:
    """Sums `x` down to a shape, which undoes a broadcast or a `repeat_interleave`.

    Extra leading axes are summed away. Along each of the others, consecutive blocks are summed.

    Raises:
        ShapeError: If a size of `x` is not a multiple of its target.

    Example:
        >>> F.sum_to_shape(jnp.array([[1, 2, 3, 4], [10, 20, 30, 40]]), [2]).tolist()
        [33, 77]
    """
    dtype = _sum_to_shape_rule(x, shape).dtype
    extra = x.ndim - len(shape)
    blocked = list(x.shape[:extra])
    for size, target in zip(x.shape[extra:], shape, strict=True):
        blocked += [target, 1 if target == size else size // target]
    blocks = at_least_float32(x.astype(dtype)).reshape(blocked)
    summed = (*range(extra), *range(extra + 1, blocks.ndim, 2))
    return jnp.sum(blocks, summed, promote_integers=False).astype(dtype)
