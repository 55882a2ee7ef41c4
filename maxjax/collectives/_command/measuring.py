"""Times a trial, and checks every element of its results."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from maxjax.collectives._command import progress, values
from maxjax.collectives._command.job import from_all_processes
from maxjax.collectives._command.routes import Buffers, Route
from maxjax.collectives._command.rows import Fault, Iterations, Row, count_wrong
from maxjax.collectives._command.trials import Trial
from maxjax.collectives._launch import local_ranks
from maxjax.collectives._ranks import from_every_process

# By the value of -a. Processes have equally many ranks, so the mean over ranks is theirs.
AVERAGES: tuple[Callable[[np.ndarray], float], ...] = (lambda us: us[0], np.mean, np.min, np.max)


class Schedule(NamedTuple):
    """The flags -n, -w, -m and -a."""

    iterations: int
    warmups: int
    operations: int
    average: int


def _time_when_ready(arrays: Buffers) -> float:
    jax.block_until_ready(arrays)
    return time.perf_counter()


class _Runner:
    """This process's share of a trial."""

    def __init__(self, trial: Trial, route: Route) -> None:
        self.trial, self.route = trial, route
        self.groups = [ranks for group in trial.groups if (ranks := trial.local(group))]
        self.waiters = ThreadPoolExecutor(len(trial.groups))
        self.load(0)

    def load(self, seed: int) -> None:
        inputs = values.buffers(self.trial, seed)
        self.buffers: Buffers = jax.block_until_ready(self.route.load(inputs))

    def _ends(self) -> list[float]:
        """Waits for each group in a thread, so that a slow one adds to no other's time."""
        if len(self.groups) < 2:
            return [_time_when_ready(self.result)] * len(self.groups)
        parts = iter(self.route.read(self.result))
        by_group = [[next(parts) for _ in ranks] for ranks in self.groups]
        return list(self.waiters.map(_time_when_ready, by_group))

    def microseconds(self, operations: int) -> np.ndarray:
        """Runs operations back to back, and returns each local rank's time for one."""
        waits, seconds = not self.trial.can_queue, np.zeros(len(self.groups))
        with progress.doing(f"waiting for the result of {self.trial}"):
            start = time.perf_counter()
            for remaining in reversed(range(operations)):
                self.result = self.route.run(self.buffers)
                if self.trial.in_place:
                    self.buffers = self.result
                if waits or not remaining:
                    seconds += np.subtract(self._ends(), start)
                    start = time.perf_counter()
                progress.step()
        by_rank = np.zeros(len(self.trial.devices))
        for ranks, total in zip(self.groups, seconds, strict=True):
            by_rank[ranks] = total * 1e6 / operations
        return by_rank[local_ranks(self.trial.devices)]

    def in_step(self, operations: int) -> np.ndarray:
        """Meets the other processes first, or a late one would count against those that wait."""
        from_all_processes(0)
        return self.microseconds(operations)

    def faults(self, seed: int) -> tuple[Fault, ...]:
        """Runs once on new inputs, and returns the faults of all processes."""
        self.load(seed)
        self.in_step(1)
        results, wanted = self.route.read(self.result), values.expected(self.trial, seed)
        faults = []
        for rank, result, want in zip(self.trial.local_ranks, results, wanted, strict=True):
            progress.step()
            got = np.asarray(result).ravel()
            if count := int(np.count_nonzero(differs := values.differs(self.trial, got, want))):
                index = int(differs.argmax())
                faults.append(Fault(rank, count, index, str(got[index]), str(want[index])))
        if jax.process_count() > 1:
            faults = [Fault(*fault) for theirs in from_every_process(faults) for fault in theirs]
        return tuple(sorted(faults))


def _of_all_ranks(local: np.ndarray) -> np.ndarray:
    return np.concatenate(list(from_all_processes(local)))


def measure(trial: Trial, route: Route, schedule: Schedule, checks: range) -> Row:
    """Returns the same row in every process. `checks` are the seeds of the checked inputs."""
    runner = _Runner(trial, route)
    iterations, warmups, operations, average = schedule
    with runner.waiters:
        runner.in_step(1 + warmups * operations)  # the first call compiles
        timed = [runner.in_step(operations) for _ in range(iterations)]
        singles = _of_all_ranks(np.column_stack(timed))
        if trial.can_queue:  # as in nccl-tests, the mean then has no wait between iterations
            means = _of_all_ranks(runner.in_step(iterations * operations))
        else:
            means = singles.mean(1)
        worst = max(map(runner.faults, checks), key=count_wrong, default=None)
    # A process at neither end of a transfer has nothing to wait for.
    reported = float(means.max() if trial.is_transfer else AVERAGES[average](means))
    return Row(trial, (reported,), means, Iterations.of(singles), worst)


def measure_alone(trial: Trial, route: Callable[[Trial], Route], schedule: Schedule) -> Iterations:
    """Times each rank in a group of its own. Those of a process take turns."""
    trials = map(trial.alone, local_ranks(trial.devices))
    runners = [_Runner(alone, route(alone)) for alone in trials]
    for runner in runners:
        runner.microseconds(1 + schedule.warmups)
    rounds = []
    for _ in range(schedule.iterations):
        from_all_processes(0)
        rounds.append([runner.microseconds(schedule.operations).max() for runner in runners])
    return Iterations.of(_of_all_ranks(np.transpose(rounds)))
