"""Tails, and the ranks, groups and devices that the command names as slow."""

import itertools
import json
import re
import socket
import threading

import jax
import numpy as np
import pytest

from maxjax.collectives._command import measuring, routes, values
from maxjax.collectives._command.rows import Iterations
from maxjax.collectives._command.trials import Trial
from tests.collectives.output import parse
from tests.collectives.ranks import cpus

pytestmark = pytest.mark.bulk

HOST = socket.gethostname()


def test_the_json_has_the_tails(run, clock, tmp_path):
    milliseconds = [3, 1, 50, 2, 4]
    costs = iter([900, *milliseconds])  # the first call compiles
    clock.cost = lambda trial: 7e-3 if trial.in_place else next(costs) / 1e3
    path = tmp_path / "results.json"
    assert run("sendrecv -g 1 -b 1K -e 1K -c 0 -n 5 --json", str(path))[0] == 0
    (row,) = json.loads(path.read_text())["results"][0]["rows"]
    keys, tails = ["time_us", "p50", "p99", "max"], np.percentile(milliseconds, [50, 99, 100])
    for half, want in ((row, [12, *tails]), (row["in_place"], [7] * 4)):
        for figures in (half, *half["processes"], *half["groups"]):
            assert [figures[key] / 1e3 for key in keys] == pytest.approx(want)
    assert row["processes"][0]["host"] == HOST


def test_a_long_run_keeps_a_fair_sample_and_the_extremes():
    passes = [Iterations.of(np.full((1, 100), float(number))) for number in range(1, 101)]
    whole = Iterations.of(np.array([[1e6]]))
    for later in passes:
        whole = whole.followed_by(later)
    assert (whole.count, whole.samples.size, whole.least[0]) == (10001, 2000, 1)
    assert whole.tails([0]) == pytest.approx({"p50": 50, "p99": 99, "max": 1e6}, rel=0.1)


@pytest.mark.parametrize(
    ("alone", "others", "named"),
    [
        ([5e-3], 1e-3, [2]),
        ([5e-3, 5e-3, 1e-3], 1e-3, []),  # not always
        ([5e-3] * 5 + [1e-3], 1e-3, []),  # not when it is timed again
        ([1.9e-3], 1e-3, []),  # not far
        ([3e-4], 1e-4, []),  # within a host's jitter
    ],
)
def test_a_rank_that_is_always_far_behind_is_named(run, clock, tmp_path, alone, others, named):
    costs = itertools.cycle(alone)
    clock.cost = lambda trial: next(costs) if trial.ranks == [2] else others
    path = tmp_path / "results.json"
    status, _, text = run("all_reduce -g 3 -b 1K -e 1K -c 0 -n 3 --json", str(path))
    assert (status, parse(text).out_of_bounds) == (0, "0 OK")
    assert re.findall(r"SLOW RANK: (.*)", text) == [
        f"rank 2 (process 0, cpu:2 on {HOST}) takes 5000.0 us, where the others take 1000.0 us"
    ] * len(named)
    assert json.loads(path.read_text())["results"][0]["slow_ranks"] == named


def test_a_slow_group_is_named_among_those_of_one_process(run, clock, monkeypatch, tmp_path):
    def ready(arrays, wait=measuring._time_when_ready):
        is_slow = [x.devices() for x in arrays] == [{device} for device in cpus([1, 3])]
        return wait(arrays) + is_slow * 0.1

    monkeypatch.setattr(measuring, "_time_when_ready", ready)
    monkeypatch.setenv("NCCL_TESTS_SPLIT", "MOD 2")
    path = tmp_path / "results.json"
    status, _, text = run("all_reduce -b 1K -e 1K -c 0 -n 3 --json", str(path))
    assert status == 0
    assert re.findall(r"SLOW GROUP: (.*) takes", text) == [f"group 1 (ranks 1, 3 on {HOST})"]
    assert json.loads(path.read_text())["results"][0]["slow_groups"] == [1]


def test_groups_are_waited_for_at_once(run, monkeypatch):
    together, threads = threading.Barrier(2, timeout=60), set()

    def ready(arrays, wait=measuring._time_when_ready):
        threads.add(threading.current_thread())
        together.wait()
        return wait(arrays)

    monkeypatch.setattr(measuring, "_time_when_ready", ready)
    monkeypatch.setenv("NCCL_TESTS_SPLIT", "MOD 2")
    assert run("all_reduce -b 1K -e 1K -c 0")[0] == 0
    assert threading.current_thread() not in threads


def test_host_names_the_device_that_stays_slow(run, clock, tmp_path):
    costs = {"copy rank 2 -> host": itertools.repeat(4e-2), "copy host -> rank 0": iter([1] * 3)}
    usual = {"to_device": 1e-3, "to_host": 4e-3}
    clock.cost = lambda trial: next(costs.get(str(trial), iter([])), usual[trial.collective])
    path, flags = tmp_path / "host.json", "host -g 3 -e 1000"
    status, rows, text = run(f"{flags} --json", str(path))
    assert status == 0
    assert [list(map(float, row)) for row in rows] == [
        [rank, 1000, 1000, 1e-3, 0, back, 1 / back, 0]
        for rank, back in enumerate([4000, 4000, 40000])
    ]
    assert re.findall(r"SLOW DEVICE: (.*)", text) == [
        f"rank 2 (process 0, cpu:2 on {HOST}), to the host: 2.5e-05 GB/s, 10% of the median"
    ]
    assert json.loads(path.read_text())["results"][0]["slow_devices"] == [2]
    assert run(f"{flags} --baseline", str(path))[0] == 0
    status, _, text = run(f"{flags} --min-busbw 0.0001")
    assert (status, re.findall(r"FAILED: (.*) averaged", text)) == (1, ["copy rank 2 -> host"])


def test_host_checks_its_copies(run, intercept):
    def spoil(trial, result):
        if str(trial) == "copy rank 1 -> host":
            result[0][3] = 0
        return result

    intercept(spoil)
    status, rows, text = run("host -g 2 -e 1K")
    assert (status, [(row[4], row[7]) for row in rows]) == (1, [("0", "0"), ("0", "1")])
    assert re.search(r"WRONG: copy rank 1 -> host: rank 1 .* index 3: got 0.0", text)


@pytest.mark.parametrize("way", ["to_device", "to_host"])
def test_each_copy_moves_the_bytes(way):
    def address(x):
        return x.unsafe_buffer_pointer() if isinstance(x, jax.Array) else x.ctypes.data

    trial = Trial(way, "shard_map", tuple(cpus()), ((1,),), np.dtype("int32"), 2**12)
    route = routes.route(trial)
    loaded = [route.load(values.buffers(trial, seed)) for seed in range(8)]  # some are aligned
    arrays = [x for buffers in loaded for x in (*buffers, *route.run(buffers), *route.run(buffers))]
    assert len(set(map(address, arrays))) == 24
