"""What running totals and products share."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._kit.dtypes import allowed_dtype, at_least_float32
from maxjax._kit.shapes import is_static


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
    """JAX differentiates a product by halving its axis, which a symbolic size does not allow."""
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
