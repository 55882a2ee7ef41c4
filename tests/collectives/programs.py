"""Programs that could hang, so that the tests run them as processes with a timeout."""

import os
import runpy
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from maxjax import MaxjaxError, collectives
from maxjax import functional as F
from maxjax.collectives._command import measuring, routes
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


def slow_command(when, *arguments):
    """Runs the command in a process that is late to start each operation, or to finish it."""

    def slow_route(trial, make=routes.route):
        route = make(trial)

        def run(buffers):
            time.sleep(0.3 * (when == "start"))
            result = jax.block_until_ready(route.run(buffers))
            time.sleep(0.3 * (when == "finish" and trial.group_size > 1))
            return result

        return route._replace(run=run)

    routes.route = slow_route
    _run_command(arguments)


def stuck_command(how, *arguments):
    """Runs the command, which never gets past its first trial."""

    def stick(*_):
        if how == "frozen":
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(600)

    measuring.measure = stick
    _run_command(arguments)


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    globals()[name](*arguments)
    print("finished")
