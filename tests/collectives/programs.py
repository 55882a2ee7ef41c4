"""Programs that could hang, so that the tests run them as processes with a timeout."""

import itertools
import os
import runpy
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from maxjax import MaxjaxError, collectives
from maxjax import functional as F
from maxjax.collectives._command import job, measuring, progress, routes
from tests.collectives.ranks import MODES, arrays_on, draws, in_a_graph, tensors_on


def back_to_back():
    def calls(ids, count):
        inputs = arrays_on([np.full(4, i, np.float32) for i in ids], ids)
        results = [F.allreduce_sum(inputs) for _ in range(count)]
        assert {float(np.asarray(result[-1])[0]) for result in results} == {28}

    calls(range(8), 1000)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(calls, [range(8), range(7, -1, -1)], [500, 500]))


def two_processes(address, process):
    process = int(process)
    jax.distributed.initialize(
        address,
        2,
        process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=120,
    )
    ids = [(0, 1), (2, 0)][process]
    mine = slice(2 * process, 2 * process + 2)

    def check(results, wants):
        assert [np.asarray(x).tolist() for x in results] == [x.tolist() for x in wants]

    values = [x + 2**60 for x in draws(5, 5, 5, 5, dtype=np.int64)]
    for run in MODES:
        totals = run(F.allreduce_sum, values[mine], ids)
        check(totals, [sum(values)] * 2)
        assert tuple(x.device.id for x in totals) == ids
        check(run(F.allgather, values[mine], ids), [np.concatenate(values)] * 2)
        check(run(F.reduce_scatter, values[mine], ids), np.array_split(sum(values), 4)[mine])
    inputs = tensors_on(values[mine], ids)
    devices = [x.device for x in inputs]
    check(F.distributed_broadcast(inputs[1], devices, root=1), [values[3]] * 2)

    uneven = draws(1, 3, 0, 2)
    inputs = tensors_on(uneven[mine], ids)
    with jax.transfer_guard("disallow"):
        wholes = F.allgather(inputs)
    check(wholes, [np.concatenate(uneven)] * 2)
    count = 1 + process
    check(F.allgather(inputs[:count]), [np.concatenate([uneven[0], *uneven[2:]])] * count)

    arrays = [
        jax.device_put(x, jax.local_devices()[i]) for x, i in zip(uneven[mine], ids, strict=True)
    ]
    gradients = jax.grad(lambda xs: (F.allgather(xs)[0] ** 2).sum())(arrays)
    check(gradients, [4 * x for x in uneven[mine]])

    mistakes = {
        r"inputs\[0\] of process 1 is \[0\]": lambda: F.allreduce_sum(inputs[:1]),
        "same dtype": lambda: F.allgather([inputs[0].cast(["int8", "int32"][process])]),
        "process 1 must not repeat": lambda: F.allgather([inputs[0], inputs[1 - process]]),
        "same calls in the same order": lambda: [F.allgather, F.allreduce_sum][process](inputs),
        "every process must pass the same": lambda: in_a_graph(F.allgather, uneven[mine], ids),
        "cannot reach other processes": lambda: jax.jit(F.allreduce_sum)(arrays[:1]),
    }
    for match, mistake in mistakes.items():
        with pytest.raises(MaxjaxError, match=match):
            mistake()


def _run_command(arguments):
    sys.argv[1:] = arguments
    runpy.run_module("maxjax.collectives", run_name="__main__")


def faulty_command(*arguments):
    """Runs the command, with a sum that spoils one element on rank 1."""

    def faulty(inputs, axis_name):
        (total,) = F.allreduce_sum(inputs, axis_name=axis_name)
        return [jax.lax.select(jax.lax.axis_index(axis_name) == 1, total.at[5].set(-1), total)]

    collectives.allreduce_sum = faulty
    _run_command(arguments)


def _after_each_operation(action):
    def watched(trial, make=routes.route):
        route = make(trial)
        return route._replace(run=lambda buffers: (route.run(buffers), action(trial))[0])

    routes.route = watched


def late_command(*arguments):
    """Runs the command in a process that really sleeps in each operation, also when alone."""
    _after_each_operation(lambda trial: time.sleep(0.3))
    _run_command(arguments)


def clocked_command(*arguments):
    """Runs the command by a clock that no load can move: among others, process 1 is slow."""
    clock = SimpleNamespace(now=0.0)

    def tick(trial):
        clock.now += 0.3 if jax.process_index() == 1 and trial.group_size > 1 else 0.001

    measuring.time = SimpleNamespace(perf_counter=lambda: clock.now)
    _after_each_operation(tick)
    _run_command(arguments)


def stuck_command(*arguments):
    """Runs the command, with process 1 stuck in its first trial. Only from then on, time flies."""

    def measure(*how, correct=measuring.measure):
        progress.time = SimpleNamespace(monotonic=itertools.count(time.monotonic()).__next__)
        progress._POLL = [0.04, 0][jax.process_index()]
        time.sleep(600 * jax.process_index())
        return correct(*how)

    measuring.measure = measure
    _run_command(arguments)


def frozen_command(*arguments):
    """Runs the command, whose worker stops with all its threads."""
    job.time_out = lambda options: None
    job.join = lambda options: os.kill(os.getpid(), signal.SIGSTOP)
    _run_command(arguments)


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    globals()[name](*arguments)
    print("finished")
