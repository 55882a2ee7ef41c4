"""What reductions, scans and segment ops share: their axes, and how they add up and divide."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._kit.dtypes import allowed_dtype, at_least_float32, index_dtype
from maxjax._kit.padding import highest, is_padded, lowest, true_shape, true_size, with_tail
from maxjax._kit.roles import Axes
from maxjax._kit.shapes import check_axes, is_static
from maxjax.errors import OutOfRangeError
from maxjax.ops._shared.nans import restore_nan
from maxjax.ops._tuned.normalization import by_suspicion


class Reduction:
    """The checked `axis` and `keepdims` of a reduction.

    Attributes:
        axes: The axes to reduce, in ascending order.
        count: How many elements go into each element of the result.
        shape: The result's shape.
    """

    def __init__(self, x: Array, axis: Axes, keepdims: bool) -> None:
        if x.ndim == 0 and axis not in (None, ()):
            raise OutOfRangeError(
                f"axis {axis} is out of range: a rank-0 tensor has no axes.\nPass axis=None."
            )
        self.axes = tuple(range(x.ndim) if axis is None else sorted(check_axes(axis, x.ndim)))
        self._sizes = true_shape(x)
        self.count = math.prod(self._sizes[i] for i in self.axes)
        if not keepdims:
            self.shape = tuple(size for i, size in enumerate(x.shape) if i not in self.axes)
        elif axis is None:
            self.shape = (1,)
        else:
            self.shape = tuple(1 if i in self.axes else size for i, size in enumerate(x.shape))

    def sum(self, x: Array) -> Array:
        """Adds up in the dtype of `x`, keeping its rank."""
        terms = with_tail(x, 0, self.axes, self._sizes)
        return jnp.sum(terms, self.axes, dtype=x.dtype, keepdims=True)

    def mean(self, x: Array) -> Array:
        """Averages floats, keeping the rank."""
        return divide(self.sum(x), self.count)

    def centre(self, x: Array) -> Array:
        """The mean, but exactly the common value where all elements are equal."""
        if is_padded(self.count):
            first = x[tuple(slice(1 if axis in self.axes else None) for axis in range(x.ndim))]
            x = with_tail(x, first, self.axes, self._sizes)
        return centre(x, self.mean(x), self.axes)

    def extreme(
        self, choose: Callable[..., Array], x: Array, initial: float | None = None
    ) -> Array:
        """Applies `jnp.max` or `jnp.min`, keeping the rank. NaN wins."""
        x = with_tail(
            x, (lowest if choose is jnp.max else highest)(x.dtype), self.axes, self._sizes
        )
        return restore_nan(choose(x, self.axes, keepdims=True, initial=initial), x, self.sum)

    def finish(self, result: Array, dtype: np.dtype) -> Array:
        return result.reshape(self.shape).astype(dtype)


def countable(x: Array) -> Array:
    """Casts bools to integers, so that adding them up counts them."""
    return x.astype(index_dtype()) if x.dtype == jnp.bool_ else x


def divide(totals: Array, count: int | Array) -> Array:
    """Divides floats by a count, correctly rounded."""
    # XLA would multiply by the reciprocal, which makes the mean of 41 ones less than 1.
    return totals / lax.optimization_barrier(jnp.full(totals.shape, true_size(count), totals.dtype))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def centre(x: Array, mean: Array, axes: tuple[int, ...]) -> Array:
    """Returns the mean of `x` over axes, made exact where the values are all equal.

    There the mean's rounding error would be the whole deviation, and normalizing would make it 1.
    """
    return _common_value_or_mean(x, mean, axes)


@centre.defjvp
def _centre_jvp(
    axes: tuple[int, ...], primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return centre(*primals, axes), tangents[1]


@by_suspicion
def _common_value_or_mean(x: Array, mean: Array, axes: tuple[int, ...]) -> Array:
    most = jnp.max(x, axes, keepdims=True, initial=-math.inf)
    least = jnp.min(x, axes, keepdims=True, initial=math.inf)
    return jnp.where(most == least, most, mean)


def integer_mean(x: Array, add_up: Callable[[Array], Array], count: int | Array) -> Array:
    """Returns `add_up(x) / count` rounded toward zero, exact even if that total would overflow.

    This is long division, on digits narrow enough that all of `x` can be added up. Most inputs
    are a single digit.
    """
    wide = x.astype(allowed_dtype(np.uint64 if x.dtype.kind == "u" else np.int64))
    count = jnp.maximum(jnp.asarray(true_size(count), wide.dtype), 1)
    size_bits = int(x.size).bit_length() if is_static(x.size) else 40
    digit_bits = max(8 * wide.dtype.itemsize - 2 - size_bits, 1)
    top, *lower = reversed(range(0, 8 * x.dtype.itemsize, digit_bits))

    quotient, remainder = jnp.divmod(add_up(wide >> top), count)
    for shift in lower:
        digits = (wide >> shift) & (2**digit_bits - 1)
        digit, remainder = jnp.divmod((remainder << digit_bits) + add_up(digits), count)
        quotient = (quotient << digit_bits) + digit
    return jnp.where((quotient < 0) & (remainder > 0), quotient + 1, quotient).astype(x.dtype)


def to_accumulate(x: Array) -> Array:
    """Casts floats to the next wider type, where there is one."""
    return x.astype(allowed_dtype(np.float64)) if x.dtype == jnp.float32 else at_least_float32(x)


def shifted(x: Array, axis: int, reverse: bool, first: int = 0) -> Array:
    """Moves each element one step on along an axis, and starts each line with `first`."""
    shift = [(0, 0, 0)] * x.ndim
    shift[axis] = (-1, 1, 0) if reverse else (1, -1, 0)
    return lax.pad(x, jnp.asarray(first, x.dtype), shift)


def product_of(x: Array, axes: Sequence[int]) -> Array:
    def by_steps(x: Array) -> Array:
        for axis in sorted(axes, reverse=True):
            x = _multiply_by_steps(x, axis)[0]
        return x

    return _multiply(lambda x: jnp.prod(x, axes, promote_integers=False), by_steps, x, axes)


def running_products(x: Array, axis: int, reverse: bool) -> Array:
    at_once = functools.partial(lax.cumprod, axis=axis, reverse=reverse)
    return _multiply(at_once, lambda x: _multiply_by_steps(x, axis, reverse)[1], x, [axis])


def _multiply(
    at_once: Callable[[Array], Array],
    by_steps: Callable[[Array], Array],
    x: Array,
    axes: Sequence[int],
) -> Array:
    """Multiplies the elements along some axes.

    JAX differentiates a product by halving its axis, which a symbolic size does not allow.
    """
    if all(is_static(x.shape[axis]) for axis in axes):
        return at_once(x)
    differentiable = jax.custom_jvp(lambda x: at_once(x))
    differentiable.defjvp(functools.partial(jax.jvp, by_steps))
    return differentiable(x)


def _multiply_by_steps(x: Array, axis: int, reverse: bool = False) -> tuple[Array, Array]:
    """Returns the product along an axis, and the running products."""
    rows = jnp.moveaxis(x, axis, 0)
    one = jnp.ones_like(rows, shape=rows.shape[1:])
    total, running = lax.scan(lambda so_far, row: (so_far * row,) * 2, one, rows, reverse=reverse)
    return total, jnp.moveaxis(running, 0, axis)
