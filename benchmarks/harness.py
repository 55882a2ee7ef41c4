"""Measures contenders in alternation, so that a drift in the machine's speed hits all alike."""

import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

ROUNDS = 7
PAUSE = 0.05  # seconds for the last contender's threads to stop spinning
TURN = 0.06  # seconds for which a contender's call is repeated in one round


class Ratio(NamedTuple):
    """The median and the range, over the rounds, of a cost divided by a peer's."""

    median: float
    low: float
    high: float


@dataclass
class Comparison:
    """The costs of one piece of work. Lower is better.

    Attributes:
        samples: Each contender's cost in each round. The first is the subject, the rest its peers.
        limits: For some peers, the highest ratio that meets the target. Only the JSON has them.
        unit: "s", "B" or "tokens".
    """

    name: str
    samples: Mapping[str, list[float]]
    limits: Mapping[str, float] = field(default_factory=dict)
    unit: str = "s"

    @property
    def peers(self) -> list[str]:
        return list(self.samples)[1:]

    @property
    def cost(self) -> float:
        return statistics.median(next(iter(self.samples.values())))

    def ratio(self, peer: str) -> Ratio:
        ratios = np.divide(next(iter(self.samples.values())), self.samples[peer]).tolist()
        return Ratio(statistics.median(ratios), min(ratios), max(ratios))


def alternate(measures: Mapping[str, Callable[[], Any]], rounds: int = ROUNDS) -> dict[str, list]:
    """Returns what each function gave in each round. They take turns to go first."""
    samples: dict[str, list] = {name: [] for name in measures}
    order = list(measures)
    for _ in range(rounds):
        for name in order:
            time.sleep(PAUSE)
            samples[name].append(measures[name]())
        order.append(order.pop(0))
    return samples


def time_calls(calls: Mapping[str, Callable[[], Any]], rounds: int = ROUNDS) -> dict[str, list]:
    """Returns the seconds that a warm call of each function took in each round."""
    for call in calls.values():
        finish(call())
    return alternate({name: functools.partial(seconds, c) for name, c in calls.items()}, rounds)


def seconds(call: Callable[[], Any]) -> float:
    """Returns the median time of a call, waiting for its result, over one turn."""
    times = []
    end = time.perf_counter() + TURN
    while (start := time.perf_counter()) < end:
        finish(call())
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def finish(result: Any) -> None:
    """Waits for work that a call has only started."""
    if isinstance(result, jax.Array):
        result.block_until_ready()
    elif isinstance(result, list | tuple):
        for each in result:
            finish(each)
    elif hasattr(result, "_storage"):  # a Tensor or a Buffer, which any public route would share
        result._storage.value.block_until_ready()
    elif getattr(result, "is_cuda", False):
        sys.modules["torch"].cuda.synchronize()


def check_agreement(name: str, results: Mapping[str, Any], tolerance: float = 1e-4) -> None:
    """Raises unless all results are the first, to within `tolerance` of its largest element."""
    (subject, want), *others = ((who, _as_float64(result)) for who, result in results.items())
    for peer, got in others:
        if got.shape != want.shape:
            raise AssertionError(f"{name}: {subject} gives shape {want.shape}, {peer} {got.shape}.")
        if not (gap := np.abs(got - want).max()) <= tolerance * np.abs(want).max():
            raise AssertionError(f"{name}: {subject} and {peer} differ by {gap:.3g}.")


def _as_float64(result: Any) -> np.ndarray:
    is_torch = hasattr(result, "detach")
    return np.asarray(result.cpu().double() if is_torch else result).astype(np.float64)


def geometric_mean(name: str, rows: list[Comparison], limits: Mapping[str, float]) -> Comparison:
    """Returns the comparison whose ratios are, round by round, the geometric means of others'."""
    samples = {
        contender: np.exp(np.log([row.samples[contender] for row in rows]).mean(0)).tolist()
        for contender in rows[0].samples
    }
    return Comparison(name, samples, limits, rows[0].unit)


def torch_device() -> str:
    """Returns PyTorch's name for the kind of device that JAX uses."""
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """Keeps the peers from rounding float32 products to TF32 on a GPU, which maxjax never does."""
    import torch

    # A CPU needs no such request, and JAX 0.12.2 would slow the peers down for it.
    precision = None if jax.default_backend() == "cpu" else "highest"
    with (
        jax.default_matmul_precision(precision),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        torch.inference_mode(),
    ):
        yield
