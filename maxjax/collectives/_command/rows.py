"""What a trial's measurement gives: times, tails and wrong elements."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from maxjax.collectives._command.trials import Trial

_MOST_SAMPLES = 2000  # of a row's iterations, so that a long run's memory is bounded


class Fault(NamedTuple):
    """A rank's wrong elements: how many, and the first."""

    rank: int
    wrong: int
    first_index: int
    got: str
    expected: str


@dataclass(frozen=True, eq=False)
class Iterations:
    """The microseconds of single iterations. Each array has a first axis of all the ranks."""

    samples: np.ndarray  # every iteration, or in a long run a random choice of them
    least: np.ndarray
    greatest: np.ndarray
    count: int

    @classmethod
    def of(cls, times: np.ndarray) -> "Iterations":
        return cls(times, times.min(1), times.max(1), times.shape[1])

    def followed_by(self, later: "Iterations") -> "Iterations":
        count = self.count + later.count
        samples = [self.samples, later.samples]
        if count > _MOST_SAMPLES:  # each iteration so far has the same chance to stay
            rng = np.random.default_rng(count)
            new = rng.hypergeometric(later.count, self.count, _MOST_SAMPLES)
            shares = zip(samples, (_MOST_SAMPLES - new, new), strict=True)
            samples = [rng.choice(x, share, replace=False, axis=1) for x, share in shares]
        least = np.minimum(self.least, later.least)
        greatest = np.maximum(self.greatest, later.greatest)
        return Iterations(np.hstack(samples), least, greatest, count)

    def tails(self, ranks: Sequence[int]) -> dict[str, float]:
        """An iteration of several ranks takes as long as the slowest of them."""
        p50, p99 = np.percentile(self.samples[list(ranks)].max(0), [50, 99]).tolist()
        return {"p50": p50, "p99": p99, "max": float(self.greatest[list(ranks)].max())}


@dataclass(frozen=True, eq=False)
class Row:
    """A trial's times, and the faults of its worst iteration, if it was checked.

    A rank's time is the one that its process took for its group.
    """

    trial: Trial
    times_us: tuple[float, ...]  # as reported, for each pass
    rank_us: np.ndarray  # each rank's mean over the passes
    iterations: Iterations
    faults: tuple[Fault, ...] | None

    @property
    def time_us(self) -> float:
        return statistics.median(self.times_us)

    @property
    def algbw(self) -> float:
        return self.trial.size / self.time_us / 1e3

    @property
    def busbw(self) -> float:
        return self.algbw * self.trial.bus_factor

    @property
    def wrong(self) -> int | None:
        return None if self.faults is None else count_wrong(self.faults)

    def followed_by(self, later: "Row") -> "Row":
        passes = len(self.times_us), len(later.times_us)
        return Row(
            self.trial,
            self.times_us + later.times_us,
            np.average([self.rank_us, later.rank_us], 0, passes),
            self.iterations.followed_by(later.iterations),
            max(self, later, key=lambda row: row.wrong or 0).faults,
        )


def count_wrong(faults: Sequence[Fault]) -> int:
    return sum(fault.wrong for fault in faults)


def total_wrong(rows: Sequence[Row]) -> int:
    return sum(row.wrong or 0 for row in rows)


def average_busbw(rows: Sequence[Row]) -> float:
    return statistics.fmean(row.busbw for row in rows)


def side_by_side(rows: Sequence[Row]) -> list[tuple[Row, Row]]:
    """Pairs each row of a sweep with the one in place, which follows it."""
    return list(zip(rows[::2], rows[1::2], strict=True))
