"""Rotary frequencies, stretched as a model's configuration says."""

import math
from collections.abc import Mapping
from typing import cast

import numpy as np

from maxjax._dispatch.define import named_in_errors
from maxjax.errors import ArgumentError, UnsupportedError
from maxjax.nn.rope._stretching import index_of, llama3, magnitude, yarn
from maxjax.nn.rope.rope import _frequencies

__all__ = ["frequencies"]


@named_in_errors
def frequencies(
    dim: int, base: float, scaling: Mapping[str, object] | None = None
) -> tuple[np.ndarray, float]:
    """Returns `dim / 2` float32 frequencies, and the factor for their cosines and sines.

    Args:
        scaling: The `rope_scaling` or `rope_parameters` of a Hugging Face configuration. Its
            `rope_type` may be default, linear, llama3 or yarn.

    Example:
        >>> frequencies(4, 16.0, {"rope_type": "linear", "factor": 2})
        (array([0.5  , 0.125], dtype=float32), 1.0)
    """
    given = {name: value for name, value in (scaling or {}).items() if value is not None}
    kind = given.get("rope_type", given.get("type", "default"))

    def option(name: str, default: float | None = None) -> float:
        value = given.get(name, default)
        if not (isinstance(value, int | float | np.number) and value > 0):
            raise ArgumentError(f"{kind} scaling needs a positive {name}, got {value!r}.")
        return float(value)

    plain, gain = _frequencies(dim, base), 1.0
    if kind == "default":
        scaled = plain
    elif kind == "linear":
        scaled = plain / option("factor")
    elif kind == "llama3":
        names = "original_max_position_embeddings", "low_freq_factor", "high_freq_factor", "factor"
        scaled = llama3(plain, *map(option, names))
    elif kind == "yarn":
        length, factor = option("original_max_position_embeddings"), option("factor")
        betas = option("beta_fast", 32), option("beta_slow", 1)
        start, end = (index_of(turns, dim, base, length) for turns in betas)
        if given.get("truncate", True):
            start, end = math.floor(start), math.ceil(end)
        scaled = yarn(plain, max(start, 0), min(end, dim - 1), factor)
        over, under = (cast(float, given.get(name)) for name in ("mscale", "mscale_all_dim"))
        ratio = over and under and magnitude(factor, over) / magnitude(factor, under)
        gain = option("attention_factor", ratio or magnitude(factor))
    else:
        raise UnsupportedError(f"rope_type is {kind!r}, not default, linear, llama3 or yarn.")
    return scaled.astype(np.float32), gain
