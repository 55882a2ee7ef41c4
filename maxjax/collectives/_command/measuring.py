"""Times a trial, and checks every element of its results."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from maxjax import collectives
from maxjax.collectives._command import progress
from maxjax.collectives._command.job import from_all_processes
from maxjax.collectives._command.trials import Trial
from maxjax.collectives._launch import AXIS, joined, local_ranks, mapped, shards
from maxjax.collectives._ranks import from_every_process


class Fault(NamedTuple):
    """A rank's wrong elements: how many, and the first."""

    rank: int
    wrong: int
    first_index: int
    got: str
    expected: str


class Row(NamedTuple):
    """A trial's time in each pass, and the faults of its worst iteration, if it was checked."""

    trial: Trial
    times_us: tuple[float, ...]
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
        return None if self.faults is None else _count(self.faults)

    def followed_by(self, later: "Row") -> "Row":
        worst = max(self, later, key=lambda row: row.wrong or 0)
        return worst._replace(times_us=self.times_us + later.times_us)


def _count(faults: Sequence[Fault]) -> int:
    return sum(fault.wrong for fault in faults)


class Route(NamedTuple):
    """What puts the local ranks' inputs on their devices, and what runs on the result."""

    load: Callable[[list[np.ndarray]], Any]
    run: Callable[[Any], Any]


def _function(trial: Trial) -> Callable[..., list[Array]]:
    """Returns the public function of a list that a trial calls."""
    if trial.collective == "all_reduce" and trial.op != "sum":
        return functools.partial(collectives.allreduce, op=trial.op.replace("avg", "mean"))
    if trial.collective == "sendrecv":
        return functools.partial(collectives.collective_permute, pairs=trial.pairs)
    if trial.collective == "broadcast" and trial.root:
        root = trial.devices[trial.root].process_index if trial.via == "list" else trial.root
        return functools.partial(collectives.distributed_broadcast, root=root)
    return {
        "all_reduce": collectives.allreduce_sum,
        "all_gather": collectives.allgather,
        "reduce_scatter": collectives.reduce_scatter,
        "broadcast": collectives.distributed_broadcast,
        "all_to_all": collectives.all_to_all,
    }[trial.collective]  # type: ignore[return-value]


def route(trial: Trial) -> Route:
    devices, local, function = trial.devices, trial.local_devices, _function(trial)
    place = functools.partial(jax.device_put, device=local)

    def on_one_rank(x: Array) -> Array:
        return function([x], axis_name=AXIS)[0]

    if trial.via == "shard_map":
        return Route(lambda xs: joined(place(xs), devices), mapped(on_one_rank, devices))
    if trial.via == "pmap":
        spread = jax.pmap(lambda x: x, devices=local)
        return Route(lambda xs: spread(np.stack(xs)), jax.pmap(on_one_rank, AXIS, devices=devices))
    if trial.collective == "broadcast":
        return Route(place, lambda xs: function(xs[trial.root % len(local)], local))
    return Route(place, function)


def _seconds(trial: Trial, run: Callable[[], object], iterations: int, warmups: int) -> float:
    is_cpu = trial.devices[0].platform == "cpu"

    def repeat(times: int) -> None:
        for remaining in reversed(range(times)):
            result = run()
            if is_cpu or not remaining:  # queued CPU collectives deadlock before JAX 0.12
                jax.block_until_ready(result)
            progress.step()

    repeat(1 + warmups)  # the first call compiles
    from_all_processes(0)
    start = time.perf_counter()
    repeat(iterations)
    seconds = from_all_processes(time.perf_counter() - start)
    # A process at neither end of a link has nothing to wait for.
    return float(seconds.max() if trial.link else seconds.mean()) / iterations


def _faults(trial: Trial, result: Array | list[Array], iteration: int) -> tuple[Fault, ...]:
    parts = result if isinstance(result, list) else shards(result, trial.local_devices)
    expected, faults = trial.expected(iteration), []
    for part, rank in zip(parts, local_ranks(trial.devices), strict=True):
        progress.step()
        got, want = np.asarray(part).ravel(), expected[rank]
        if count := int(np.count_nonzero(differs := trial.differs(got, want))):
            index = int(differs.argmax())
            faults.append(Fault(rank, count, index, str(got[index]), str(want[index])))
    if jax.process_count() == 1:
        return tuple(faults)
    return tuple(Fault(*fault) for theirs in from_every_process(faults) for fault in theirs)


def measure(trial: Trial, route: Route, iterations: int, warmups: int, checks: range) -> Row:
    """Returns the same row in every process. `checks` are the seeds of the checked inputs."""
    load, run = route
    waiting = f"waiting for the result of {trial}"

    def result_of(inputs: object) -> Array | list[Array]:
        with progress.doing(waiting):
            return jax.block_until_ready(run(inputs))

    def time_on(inputs: object) -> float:
        with progress.doing(waiting):
            return _seconds(trial, functools.partial(run, inputs), iterations, warmups)

    seconds = time_on(load(trial.inputs(0)))
    found = [_faults(trial, result_of(load(trial.inputs(i))), i) for i in checks]
    return Row(trial, (seconds * 1e6,), max(found, key=_count, default=None))
