"""YaRN: rotary embeddings for sequences longer than a model was trained on."""

import math

from maxjax._dispatch.define import named_in_errors
from maxjax.errors import ArgumentError
from maxjax.nn.rope._stretching import index_of, yarn
from maxjax.nn.rope.rope import _frequencies, _table
from maxjax.tensor import Tensor

__all__ = ["positional_embedding"]


@named_in_errors
def positional_embedding(
    dim: int,
    base: float,
    max_sequence_length: int,
    original_max_sequence_length: int,
    alpha: float,
    beta: float,
) -> Tensor:
    """Returns the weight of a `RotaryEmbedding`, stretched by the ratio `s` of the two lengths.

    Fast frequencies are kept, slow ones are divided by `s`, and a linear ramp joins the two. The
    table is scaled by `1 + ln(s) / 10`.

    Args:
        alpha: The ramp starts at the frequency that turns this often in the original length.
        beta: It ends at the one that turns this often, so `beta` is the smaller.

    Example:
        >>> print(positional_embedding(8, 10000.0, 512, 128, alpha=32, beta=1).shape)
        [512, 4, 2]
    """
    frequencies = _frequencies(dim, base)
    if base <= 1 or min(max_sequence_length, original_max_sequence_length, alpha, beta) <= 0:
        raise ArgumentError(
            f"base must be above 1, and the lengths, alpha and beta positive, got {base}, "
            f"{max_sequence_length}, {original_max_sequence_length}, {alpha} and {beta}."
        )

    fast, slow = (index_of(x, dim, base, original_max_sequence_length) for x in (alpha, beta))
    start, end = max(math.floor(fast), 0), min(math.ceil(slow), int(dim) - 1)
    if start >= end:
        raise ArgumentError(
            f"alpha {alpha} and beta {beta} give an empty ramp, from frequency {start} to {end}.\n"
            "alpha is the larger, as in alpha=32, beta=1."
        )
    stretch = max_sequence_length / original_max_sequence_length
    blended = yarn(frequencies, start, end, stretch)
    return _table(blended, max_sequence_length, scale=1 + math.log(stretch) / 10)
