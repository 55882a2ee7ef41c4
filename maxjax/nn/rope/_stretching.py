"""The ways to slow a rotary embedding's frequencies, for longer sequences."""

import math

import numpy as np


def slowed(frequencies: np.ndarray, share: np.ndarray, factor: float) -> np.ndarray:
    """Moves each frequency towards its quotient by `factor`, by a share held within 0 and 1."""
    share = np.clip(share, 0, 1)
    return frequencies * (1 - share + share / factor)


def index_of(turns: float, dim: int, base: float, length: int) -> float:
    """Returns where among the frequencies is the one that turns so often in a length."""
    return int(dim) / 2 * math.log(length / (math.tau * turns), base)
