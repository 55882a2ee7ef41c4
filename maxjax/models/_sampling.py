"""Chooses a request's next token, on the host.

So the choice depends on nothing but its own logits and seed, and a new option compiles nothing.
"""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from maxjax._graph.sampling import check_options
from maxjax.errors import ArgumentError, UsageError

_COLDEST = 1e-30  # which float32 can still divide by


@dataclass(frozen=True)
class Sampling:
    """The options mean what they do in transformers, and apply in this order."""

    repetition_penalty: float
    temperature: float
    top_k: int | None
    top_p: float | None
    min_p: float | None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_left_out = value is None and name in ("top_k", "top_p", "min_p")
            if not (isinstance(value, numbers.Real) or is_left_out):
                raise UsageError(f"{name} must be a number, got {value!r}.")
        check_options(self.temperature, self.top_k, self.top_p, self.min_p)
        if not 0 < self.repetition_penalty < math.inf:
            raise ArgumentError(
                f"repetition_penalty must be finite and above 0, got {self.repetition_penalty}."
            )

    @np.errstate(all="ignore")
    def choose(self, logits: np.ndarray, text: Sequence[int], rng: np.random.Generator) -> int:
        """`text` has the prompt and the tokens so far. The largest logit must be finite."""
        if (penalty := np.float32(self.repetition_penalty)) != 1:
            logits, seen = logits.copy(), logits[at := np.array(text)]
            logits[at] = np.nan_to_num(np.where(seen < 0, seen * penalty, seen / penalty))
        if self.temperature == 0:
            return int(logits.argmax())
        tokens = np.arange(len(logits))
        if self.top_k and self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
            logits = logits[tokens]
        weights = np.exp((logits - logits.max()) / np.float32(max(self.temperature, _COLDEST)))
        least = self.min_p or 0
        if self.top_p is not None and self.top_p < 1:
            totals = (rising := np.sort(weights)).cumsum(dtype=np.float64)
            dropped = totals.searchsorted((1 - self.top_p) * totals[-1], "right")
            least = max(least, rising[min(dropped, len(rising) - 1)])
        totals = np.where(weights >= least, weights, 0).cumsum(dtype=np.float64)
        return int(tokens[totals.searchsorted(rng.random() * totals[-1], "right")])


def log_probability(logits: np.ndarray, token: int) -> float:
    shifted = logits - logits.max()
    return float(shifted[token]) - math.log(np.exp(shifted).sum(dtype=np.float64))
