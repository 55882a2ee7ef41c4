"""`cumsum` as a loop that adds each element once: XLA's tree adds it about ten times."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax.ops._dtypes import is_float, is_integer, widened, widest
from maxjax.ops._tuned._lowering import batching_itself, lowering

# XLA makes one kernel of a loop whose body touches under 1 kB, as it does for this many totals.
_LANES = 4
# From here on, a step is worth the launch of its own kernels.
_WIDE = 256


def _suits(x: Array, accumulate: Callable[..., Array], axis: int, reverse: bool) -> bool:
    length = x.shape[axis]
    return (
        accumulate is lax.cumsum
        and (is_float(x.dtype) or is_integer(x.dtype))
        and x.size >= 2**14
        and 32 <= length <= x.size // _LANES
    )


@lowering(_suits, plain_derivative=True)
def by_steps(x: Array, accumulate: Callable[..., Array], axis: int, reverse: bool) -> Array:
    lines = x.reshape(-1, x.shape[axis], math.prod(x.shape[axis + 1 :]))
    totals = batching_itself(functools.partial(_add_up, reverse=reverse))(widened(lines))
    return totals.astype(x.dtype).reshape(x.shape)


def _add_up(x: Array, reverse: bool) -> Array:
    """Runs along the second axis from the end, for one tile of the other axes at a time."""
    *_, length, inner = x.shape
    lines = x.reshape(-1, length, inner)
    width = inner if inner >= _WIDE else min(inner, _LANES)
    height = min(len(lines), max(_LANES // width, 1))
    down, across = -(-len(lines) // height), -(-inner // width)
    zero = jnp.zeros((height, 1, width), widest(np.float64) if is_float(x.dtype) else x.dtype)

    # A tile that overhangs is shifted back inside, and writes some totals a second time.
    def add_tile(tile: Array, totals: Array) -> Array:
        row, column = jnp.divmod(tile, across) if across > 1 else (tile, jnp.zeros_like(tile))

        def add_step(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            total, excess, totals = state
            at = row * height, length - 1 - step if reverse else step, column * width
            term = lax.dynamic_slice(lines, at, zero.shape, allow_negative_indices=False)
            total, excess = _add(total, excess, term.astype(zero.dtype))
            update = total.astype(x.dtype)
            totals = lax.dynamic_update_slice(totals, update, at, allow_negative_indices=False)
            return total, excess, totals

        return lax.fori_loop(0, length, add_step, (zero, zero, totals))[2]

    return lax.fori_loop(0, down * across, add_tile, jnp.zeros_like(lines)).reshape(x.shape)


def _add(total: Array, excess: Array, term: Array) -> tuple[Array, Array]:
    """Where float64 is off, carries each rounding error into the next step, as Kahan does."""
    if total.dtype != jnp.float32:
        return total + term, excess
    term -= excess
    new_total = total + term
    excess = (new_total - total) - term
    return new_total, jnp.where(jnp.isfinite(excess), excess, 0)
