"""`top_k` by blocks: the best `k` elements lie in the `k` blocks with the best maxima."""

import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.dtypes import at_least_float32
from maxjax.ops._tuned._lowering import lowering
from maxjax.ops._tuned._ranks import BLOCK, block_maxima, candidates, has_ranks, ranks


def _suits(x: Array, k: int, largest: bool) -> bool:
    # XLA selects from floats of 32 bits or fewer quickly enough to win while they are few.
    is_quick = at_least_float32(x).dtype == jnp.float32 and x.size < 2**16
    return has_ranks(x.dtype) and 0 < 4 * k * BLOCK <= x.shape[-1] and not is_quick


@lowering(_suits)
def by_blocks(x: Array, k: int, largest: bool) -> Array:
    """Returns the indices of the best `k` along the last axis."""
    rows = lax.stop_gradient(x).reshape(-1, x.shape[-1])
    # In their own order, so that the lower index still wins a tie.
    blocks = jnp.sort(_highest(block_maxima(rows, largest), k))
    values, indices = candidates(rows, blocks)
    best = _highest(ranks(values, largest), k)
    return jnp.take_along_axis(indices, best, 1, mode="promise_in_bounds").reshape(*x.shape[:-1], k)


def _highest(keys: Array, k: int) -> Array:
    # XLA sorts any dtype but float32 in full. It ranks floats by their bits, NaN included.
    if keys.dtype.itemsize <= 4:
        keys = keys.astype(jnp.int32)
        keys = lax.bitcast_convert_type(jnp.where(keys < 0, keys ^ (2**31 - 1), keys), jnp.float32)
    return lax.top_k(keys, k)[1]
