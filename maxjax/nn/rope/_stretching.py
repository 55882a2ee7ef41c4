"""The arithmetic of Llama 3's and YaRN's scaling, which slow a rotary embedding's frequencies."""

import math

import numpy as np


def _slowed(frequencies: np.ndarray, share: np.ndarray, factor: float) -> np.ndarray:
    """Moves each frequency towards its quotient by `factor`, by a share held within 0 and 1."""
    share = np.clip(share, 0, 1)
    return frequencies * (1 - share + share / factor)


def llama3(
    frequencies: np.ndarray, length: float, low: float, high: float, factor: float
) -> np.ndarray:
    """Slows the frequencies that turn less than `low` times in `length`, and none above `high`."""
    turns = length * frequencies / math.tau
    share = (high - turns) / (high - low) if high != low else turns <= high
    return _slowed(frequencies, share, factor)


def index_of(turns: float, dim: int, base: float, length: float) -> float:
    """Returns the index, with its fraction, of the frequency that turns so often in `length`."""
    return int(dim) / 2 * math.log(length / (math.tau * turns), base)


def yarn(frequencies: np.ndarray, start: float, end: float, factor: float) -> np.ndarray:
    """Slows the frequencies by a ramp over their indices, from none at `start` to all at `end`.

    MAX's layers and `transformers` round those two differently, so each caller does that itself.
    """
    share = (np.arange(len(frequencies)) - start) / (end - start or 0.001)
    return _slowed(frequencies, share, factor)


def magnitude(factor: float, strength: float = 1.0) -> float:
    """Returns YaRN's gain for the cosines and sines."""
    return 1 + 0.1 * strength * math.log(factor) if factor > 1 else 1.0
