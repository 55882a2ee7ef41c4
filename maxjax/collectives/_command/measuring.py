"""Times a trial, and checks every element of its results."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import jax
import numpy as np

from maxjax.collectives._command import progress, values
from maxjax.collectives._command.job import from_all_processes
from maxjax.collectives._command.routes import Buffers, Route
from maxjax.collectives._command.rows import Fault, Iterations, Row, count_wrong
from maxjax.collectives._command.trials import Trial
from maxjax.collectives._command.variables import Group
from maxjax.collectives._launch import local_ranks
from maxjax.collectives._ranks import from_every_process

Routes = Callable[[Trial, Group], Route]

# By the value of -a. Processes have equally many ranks, so the mean over ranks is theirs.
AVERAGES: tuple[Callable[[np.ndarray], float], ...] = (lambda us: us[0], np.mean, np.min, np.max)


class Schedule(NamedTuple):
    """The flags -n, -w, -m and -a."""

    iterations: int
    warmups: int
    operations: int
    average: int


def _can_queue(trial: Trial) -> bool:
    # Queued CPU collectives deadlock before JAX 0.12, and each queued copy takes memory.
    return trial.devices[0].platform != "cpu" and not trial.is_copy


class _Runner:
    """This process's share of one group."""

    def __init__(self, trial: Trial, group: Group, routes: Routes) -> None:
        self.trial, self.group, self.route = trial, group, routes(trial, group)
        self.ranks = trial.local(group)
        self.load(0)

    def load(self, seed: int) -> None:
        inputs = values.buffers(self.trial, self.group, seed)
        self.buffers: Buffers = jax.block_until_ready(self.route.load(inputs))

    def microseconds(self, operations: int) -> float:
        """Runs operations back to back, and returns the time for each."""
        waits, start = not _can_queue(self.trial), time.perf_counter()
        for remaining in reversed(range(operations)):
            self.result = self.route.run(self.buffers)
            if self.trial.in_place:
                self.buffers = self.result
            if waits or not remaining:
                jax.block_until_ready(self.result)
            progress.step()
        return (time.perf_counter() - start) * 1e6 / operations

    def faults(self, seed: int) -> Iterator[Fault]:
        """Checks the last result, whose inputs had this seed."""
        results, wanted = (
            self.route.read(self.result),
            values.expected(self.trial, self.group, seed),
        )
        for rank, result, want in zip(self.ranks, results, wanted, strict=True):
            progress.step()
            got = np.asarray(result).ravel()
            if count := int(np.count_nonzero(differs := values.differs(self.trial, got, want))):
                index = int(differs.argmax())
                yield Fault(rank, count, index, str(got[index]), str(want[index]))


@contextmanager
def _at_once(trial: Trial, runners: Sequence[_Runner]) -> Iterator[Callable[[int], np.ndarray]]:
    """Gives a function that runs operations in all groups, and returns the local ranks' times.

    Each group has a thread, so that a slow one adds nothing to the time of the others.
    """
    start = threading.Barrier(len(runners))

    def in_thread(runner: _Runner, operations: int) -> float:
        start.wait()
        with jax.enable_x64(True):  # the setting is a thread's own
            return runner.microseconds(operations)

    def run(operations: int) -> np.ndarray:
        from_all_processes(0)  # or a late process would count against those that wait for it
        with progress.doing(f"waiting for the result of {trial}"):
            if len(runners) > 1:
                times = list(pool.map(in_thread, runners, [operations] * len(runners)))
            else:
                times = [runner.microseconds(operations) for runner in runners]
        by_rank = np.zeros(len(trial.devices))
        for runner, microseconds in zip(runners, times, strict=True):
            by_rank[runner.ranks] = microseconds
        return by_rank[local_ranks(trial.devices)]

    with ThreadPoolExecutor(max(len(runners), 1)) as pool:
        yield run


def _of_all_ranks(local: np.ndarray) -> np.ndarray:
    return np.concatenate(list(from_all_processes(local)))


def _faults(runners: Sequence[_Runner], seed: int) -> tuple[Fault, ...]:
    faults = [fault for runner in runners for fault in runner.faults(seed)]
    if jax.process_count() > 1:
        faults = [Fault(*fault) for theirs in from_every_process(faults) for fault in theirs]
    return tuple(sorted(faults))


def measure(trial: Trial, routes: Routes, schedule: Schedule, checks: range) -> Row:
    """Returns the same row in every process. `checks` are the seeds of the checked inputs."""
    runners = [_Runner(trial, group, routes) for group in trial.groups if trial.local(group)]
    iterations, warmups, operations, average = schedule
    found = []
    with _at_once(trial, runners) as run:
        run(1 + warmups * operations)  # the first call compiles
        singles = _of_all_ranks(np.column_stack([run(operations) for _ in range(iterations)]))
        # As in nccl-tests, the mean leaves out the wait after each iteration where it can.
        queues = _can_queue(trial)
        means = _of_all_ranks(run(iterations * operations)) if queues else singles.mean(1)
        for seed in checks:
            for runner in runners:
                runner.load(seed)
            run(1)
            found.append(_faults(runners, seed))
    # A process at neither end of a transfer has nothing to wait for.
    reported = float(means.max() if trial.is_transfer else AVERAGES[average](means))
    worst = max(found, key=count_wrong, default=None)
    return Row(trial, (reported,), means, Iterations.of(singles), worst)


def measure_alone(trial: Trial, routes: Routes, schedule: Schedule) -> Iterations:
    """Times each rank in a group of its own. Those of a process take turns."""
    runners = [_Runner(trial.alone(rank), (rank,), routes) for rank in local_ranks(trial.devices)]
    for runner in runners:
        runner.microseconds(1 + schedule.warmups)
    rounds = []
    for _ in range(schedule.iterations):
        from_all_processes(0)
        rounds.append([runner.microseconds(schedule.operations) for runner in runners])
    return Iterations.of(_of_all_ranks(np.transpose(rounds)))
