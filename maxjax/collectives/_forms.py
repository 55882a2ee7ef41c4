"""Chooses the form in which a collective travels.

NCCL adds up in the dtype that it sends, has no 16-bit integers, and may drop a NaN from a maximum.
So an all-reduce of narrow numbers has to widen them. Moving them and reducing locally does not.
"""

import enum

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from maxjax._kit.dtypes import is_float, is_integer, is_narrow

# Below this many bytes, a second collective is taken to cost more than the bytes that it saves.
LARGE = 2**20


class Form(enum.Enum):
    """Each value says what runs, in words for a report."""

    DIRECT = "one collective, with elements of their own size"
    WIDENED = "one collective, with elements widened to 32 bits or more"
    GATHERED = "an all-gather and a local reduction"
    SCATTERED = "an all-to-all and a local reduction"
    IN_PARTS = "an all-to-all, a local reduction and an all-gather"


def form_of(collective: str, dtype: DTypeLike, size: int, ranks: int) -> Form:
    """Returns the form of a collective among devices.

    Args:
        collective: Its name, as "allreduce_sum", "allreduce_max" or "reduce_scatter".
        size: The number of elements in one rank's input.
    """
    dtype = np.dtype(dtype)
    is_tiny_float = is_float(dtype) and jnp.finfo(dtype).bits < 8
    is_short = is_narrow(dtype) or (is_integer(dtype) and dtype.itemsize == 2)
    can_move = is_short and not is_tiny_float and ranks > 1 and size > 0
    is_large = can_move and size * dtype.itemsize >= LARGE
    at_once = Form.WIDENED if is_short else Form.DIRECT
    match collective:
        case "allreduce_mean" if not jnp.issubdtype(dtype, jnp.inexact):
            return Form.WIDENED
        case "allreduce_sum" | "reduce_scatter" if dtype == np.bool_:
            return Form.WIDENED
        case "allreduce_sum" | "allreduce_mean":
            return Form.IN_PARTS if is_large else at_once
        case "reduce_scatter":
            return Form.SCATTERED if is_large else at_once
        case "allreduce_min" | "allreduce_max" if can_move:
            return Form.IN_PARTS if ranks * size * dtype.itemsize >= LARGE else Form.GATHERED
        case "allreduce_min" | "allreduce_max":
            return at_once
        case "allreduce_prod":
            return Form.GATHERED
        case "distributed_broadcast" if is_tiny_float:
            return Form.WIDENED
    return Form.DIRECT
