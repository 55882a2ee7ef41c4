"""One row through a linear layer, as in decoding, at the speed at which memory gives the weight.

XLA's product of this layout falls well short of that, and may widen a 16-bit weight into a copy.
Only `tensordot` comes here: `matmul` is often given a transposed view, which a product reads
where it lies and a sum would copy.
"""

from collections.abc import Sequence

from jax import Array

from maxjax.ops._dtypes import is_float, widened
from maxjax.ops._tuned._lowering import lowering


def _suits(row: Array, weight: Array, row_axes: Sequence[int], weight_axes: Sequence[int]) -> bool:
    return (
        is_float(weight.dtype)
        and row.dtype == weight.dtype
        and (weight.ndim, tuple(weight_axes)) == (2, (1,))
        and row.size == weight.shape[1] >= 256
        and weight.size >= 2**18
    )


@lowering(_suits, plain_derivative=True, plain_batch=True)
def by_sums(
    row: Array, weight: Array, row_axes: Sequence[int], weight_axes: Sequence[int]
) -> Array:
    sums = (widened(weight) * widened(row).reshape(1, -1)).sum(1)
    return sums.astype(weight.dtype).reshape(*[1] * (row.ndim - 1), -1)
