"""A few rows through a weight, as in decoding, at the speed at which memory gives the weight.

Each form is for an `[out, in]` weight, as `nn.Linear` has, in an eager call or under `jax.jit`.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.dtypes import at_least_float32, is_float
from maxjax.ops._tuned._lowering import lowering
from maxjax.ops._tuned.vector_product import matmul, other_sizes

_MOST_ROWS = 64


def _count_rows(x: Array, weight: Array, axes: Sequence[int], axis: int) -> int:
    """Returns how many rows go through `axis` of a large matrix, or 0 for any other product."""
    is_large = weight.ndim == 2 and weight.size >= 2**16 and min(weight.shape) >= 2 * _MOST_ROWS
    fits = is_large and is_float(x.dtype) and x.dtype == weight.dtype and tuple(axes) == (axis,)
    return x.size // weight.shape[axis] if fits else 0


def _suits_columns(x: Array, weight: Array, x_axes: Sequence[int], axes: Sequence[int]) -> bool:
    # XLA has a kernel for rows of bfloat16, but would widen the weight for columns.
    fewest = 1 if x.dtype.itemsize >= 4 else 2
    is_few = fewest <= _count_rows(x, weight, axes, 1) <= _MOST_ROWS
    return is_few and x.dtype in (jnp.float16, jnp.float32, jnp.float64)


@lowering(_suits_columns, plain_derivative=True)
def by_columns(x: Array, weight: Array, x_axes: Sequence[int], axes: Sequence[int]) -> Array:
    """Transposes `x` and the result, where XLA would transpose the `[out, in]` weight."""
    columns = jnp.moveaxis(x, x_axes[0], 0).reshape(weight.shape[1], -1)
    # The barriers keep XLA from folding the transposes back into the product.
    product = lax.optimization_barrier(matmul(weight, lax.optimization_barrier(columns)))
    return product.T.astype(x.dtype).reshape(*other_sizes(x, x_axes), -1)


def _suits_view(x: Array, weight: Array, x_axes: Sequence[int], axes: Sequence[int]) -> bool:
    is_fused = not (0, 11) <= jax.__version_info__ < (0, 12, 2) and x.size < 4096
    return x.dtype.itemsize == 2 and _count_rows(x, weight, axes, 1) == 1 and is_fused


@lowering(_suits_view, plain_derivative=True, plain_batch=True)
def by_view(x: Array, weight: Array, x_axes: Sequence[int], axes: Sequence[int]) -> Array:
    """Spelled with a transpose, XLA widens a 16-bit `[out, in]` weight as it reads it."""
    return matmul(x.reshape(1, -1), weight.T).astype(x.dtype).reshape(*other_sizes(x, x_axes), -1)


def _suits_sums(x: Array, weight: Array, x_axes: Sequence[int], axes: Sequence[int]) -> bool:
    return x.dtype == jnp.bfloat16 and _count_rows(x, weight, axes, 1) == 1


@lowering(_suits_sums, plain_derivative=True, plain_batch=True)
def by_sums(x: Array, weight: Array, x_axes: Sequence[int], axes: Sequence[int]) -> Array:
    """Multiplies and sums, where XLA would widen a bfloat16 `[out, in]` weight into a copy."""
    sums = (at_least_float32(weight) * at_least_float32(x).reshape(1, -1)).sum(1)
    return sums.astype(x.dtype).reshape(*other_sizes(x, x_axes), -1)
