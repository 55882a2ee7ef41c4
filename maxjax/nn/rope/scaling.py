"""Rotary frequencies, stretched as a model's configuration says."""

import math
from collections.abc import Mapping
from typing import cast

import numpy as np

from maxjax._dispatch.define import named_in_errors
from maxjax.errors import ArgumentError, UnsupportedError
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
    slowed: np.ndarray | float  # how much of the stretch each frequency takes
    if kind == "default":
        return plain.astype(np.float32), gain
    if kind == "linear":
        slowed = 1.0
    elif kind == "llama3":
        turns = plain * option("original_max_position_embeddings") / math.tau
        slowed = 1 - _ramp(turns, option("low_freq_factor"), option("high_freq_factor"))
    elif kind == "yarn":
        length = option("original_max_position_embeddings")
        start, end = (
            dim / 2 * math.log(length / (math.tau * turns), base)
            for turns in (option("beta_fast", 32), option("beta_slow", 1))
        )
        if given.get("truncate", True):
            start, end = math.floor(start), math.ceil(end)
        slowed = _ramp(np.arange(len(plain)), max(start, 0), min(end, dim - 1))
        growth = max(math.log(option("factor")), 0) / 10
        over, under = (cast(float, given.get(name)) for name in ("mscale", "mscale_all_dim"))
        usual = (1 + growth * over) / (1 + growth * under) if over and under else 1 + growth
        gain = option("attention_factor", usual)
    else:
        raise UnsupportedError(f"rope_type is {kind!r}, not default, linear, llama3 or yarn.")
    return (plain * (1 - slowed + slowed / option("factor"))).astype(np.float32), gain


def _ramp(x: np.ndarray, start: float, end: float) -> np.ndarray:
    return np.clip((x - start) / (end - start or 1e-3), 0, 1)
