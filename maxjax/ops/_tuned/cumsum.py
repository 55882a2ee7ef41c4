"""`cumsum` as a loop from block to block, and vector sums within each: XLA's tree is scalar."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._kit.dtypes import allowed_dtype, is_float, is_integer
from maxjax._kit.fences import apart
from maxjax.ops._shared.reducing import shifted, to_accumulate
from maxjax.ops._tuned._lowering import batching_itself, lowering

# XLA makes one kernel of a loop whose body touches under 1 kB, as it does for this many totals.
_LANES = 4
# With this many totals side by side, a step is worth the launch of its own kernels.
_WIDE = 256
# The elements of a block fill one vector.
_BLOCK = 8


def _suits(x: Array, accumulate: Callable[..., Array], axis: int, reverse: bool) -> bool:
    is_number = is_integer(x.dtype) or (is_float(x.dtype) and x.dtype.itemsize > 1)
    return accumulate is lax.cumsum and is_number and x.size >= 2**14 and x.shape[axis] >= 32


@lowering(_suits)
def by_blocks(x: Array, accumulate: Callable[..., Array], axis: int, reverse: bool) -> Array:
    lines = x.reshape(-1, x.shape[axis], math.prod(x.shape[axis + 1 :]))
    if is_integer(x.dtype):
        return _totals(lines, reverse).reshape(x.shape)
    # JAX can neither differentiate nor transpose the loop, but knows both for an inverse.
    return lax.custom_linear_solve(
        lambda totals: totals - shifted(totals, 1, reverse),
        lines,
        solve=lambda _, terms: _totals(terms, reverse),
        transpose_solve=lambda _, terms: _totals(terms, not reverse),
    ).reshape(x.shape)


def _totals(lines: Array, reverse: bool) -> Array:
    def add_up(x: Array) -> Array:
        return _add_up_blocks(x.reshape(-1, *x.shape[-2:]), reverse).reshape(x.shape)

    return batching_itself(add_up)(lines)


def _add_up_blocks(x: Array, reverse: bool) -> Array:
    count, length, inner = x.shape
    padded = jnp.pad(x, [(0, 0), (0, -length % _BLOCK), (0, 0)])
    tail = [inner] if inner > 1 else []
    blocks = padded.reshape(-1, _BLOCK, *tail)
    sums = apart(lambda blocks: _add_pairwise(_slices(blocks)), blocks)
    offsets = shifted(_add_up(sums.reshape(count, -1, inner), reverse), 1, reverse)

    def finish(blocks: Array, offsets: Array) -> Array:
        # Selected, not multiplied by a triangle, which would spread a NaN backwards.
        place = lax.broadcasted_iota(jnp.int32, blocks.shape, 1)
        terms = [
            jnp.where(place <= i if reverse else place >= i, term, 0)
            for i, term in enumerate(_slices(blocks))
        ]
        return (offsets + _add_pairwise(terms)).astype(x.dtype)

    return apart(finish, blocks, offsets.reshape(sums.shape)).reshape(padded.shape)[:, :length]


def _slices(blocks: Array) -> list[Array]:
    wide = to_accumulate(blocks)
    return [wide[:, i : i + 1] for i in range(_BLOCK)]


def _add_pairwise(terms: list[Array]) -> Array:
    half = len(terms) // 2
    return _add_pairwise(terms[:half]) + _add_pairwise(terms[half:]) if half else terms[0]


def _add_up(x: Array, reverse: bool) -> Array:
    """Runs along the middle one of three axes, for one tile of the others at a time."""
    count, length, inner = x.shape
    width = inner if inner >= _WIDE else min(inner, _LANES)
    height = min(count, max(_LANES // width, 1))
    down, across = -(-count // height), -(-inner // width)
    wide = allowed_dtype(np.float64) if is_float(x.dtype) else x.dtype
    zero = jnp.zeros((height, 1, width), wide)

    # A tile that overhangs is shifted back inside, and writes some totals a second time.
    def add_tile(tile: Array, totals: Array) -> Array:
        row, column = jnp.divmod(tile, across) if across > 1 else (tile, jnp.zeros_like(tile))

        def add_step(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            total, excess, totals = state
            at = row * height, length - 1 - step if reverse else step, column * width
            term = lax.dynamic_slice(x, at, zero.shape, allow_negative_indices=False)
            total, excess = _add(total, excess, term.astype(zero.dtype))
            update = total.astype(x.dtype)
            totals = lax.dynamic_update_slice(totals, update, at, allow_negative_indices=False)
            return total, excess, totals

        return lax.fori_loop(0, length, add_step, (zero, zero, totals))[2]

    return lax.fori_loop(0, down * across, add_tile, jnp.zeros_like(x))


def _add(total: Array, excess: Array, term: Array) -> tuple[Array, Array]:
    """Where float64 is off, carries each rounding error into the next step, as Kahan does."""
    if total.dtype != jnp.float32:
        return total + term, excess
    term -= excess
    new_total = total + term
    excess = (new_total - total) - term
    return new_total, jnp.where(jnp.isfinite(excess), excess, 0)
