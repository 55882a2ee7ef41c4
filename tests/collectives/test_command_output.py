"""What scripts for nccl-tests pass to the command, and read from it."""

import os
import re
import socket

import jax
import numpy as np
import pytest

from maxjax.collectives._command import measuring, options, routes, values
from maxjax.collectives._command.trials import Trial
from tests.collectives.output import parse
from tests.collectives.ranks import cpus

pytestmark = pytest.mark.bulk

NAMES = "all_reduce all_gather reduce_scatter broadcast all_to_all sendrecv reduce gather scatter"


def test_a_script_reads_the_columns_and_footers(run, clock):
    clock.cost = lambda trial: 2e-3 if trial.in_place else 1e-3
    status, _, text = run("all_reduce_perf -b 8 -e 8K -f 1024 -t 1 -G 0 -m 2 -a 1 -c 1 -d float")
    output = parse(text)
    assert (status, output.out_of_bounds, output.bandwidth_verdict) == (0, "0 OK", "")
    assert output.ranks == [(i, 0, os.getpid(), socket.gethostname(), i) for i in range(4)]
    for row, size in zip(output.rows, (8, 8192), strict=True):
        assert row[:5] == [str(size), str(size // 4), "float", "sum", "-1"]
        halves = [[us, size / us / 1e3, 1.5 * size / us / 1e3, 0] for us in (1000, 2000)]
        assert list(map(float, row[5:])) == pytest.approx(np.ravel(halves), rel=1e-3)
    assert output.bandwidth == pytest.approx(1.5 * 4100 * 0.75e-6, rel=1e-5)


def test_the_names_of_nccl_tests():
    for name in NAMES.split():
        theirs = name.replace("all_to_all", "alltoall")
        for spelling in (theirs, f"{theirs}_perf"):
            assert options.parse([spelling]).collectives == [name]


@pytest.mark.parametrize("arguments", ["hypercube_perf", "pairs_perf", "host -d all"])
def test_what_is_no_operation_is_refused(run, arguments):
    assert run(arguments)[:2] == (2, [])


@pytest.mark.exhaustive
@pytest.mark.parametrize("ranks", [1, 3, 6])
@pytest.mark.parametrize("via", ["shard_map", "pmap", "list"])
def test_every_operation_with_every_root(run, ranks, via):
    status, _, text = run(f"all -b 1000 -e 1000 -g {ranks} -r all --via {via}")
    rows = parse(text).rows
    assert (status, len(rows)) == (0, 5 + 4 * ranks)
    assert {(row[8], row[12]) for row in rows} == {("0", "0")}


@pytest.mark.exhaustive
@pytest.mark.parametrize("arguments", ["reduce -o all", "gather", "scatter"])
def test_the_rooted_operations_in_every_dtype(run, arguments):
    status, rows, _ = run(f"{arguments} -b 1K -e 1K -g 3 -r 1 -d all")
    assert (status, len({row[2] for row in rows})) == (0, 12)


def loaded(name, via, in_place):
    """Returns a route on 3 ranks with root 1, its buffers, and the inputs in them."""
    ranks, dtype = (0, 1, 2), np.dtype("int32")
    trial = Trial(name, via, tuple(cpus()), (ranks,), dtype, 48, root=1, in_place=in_place)
    route, inputs = routes.route(trial), values.buffers(trial, 0)
    return route, route.load(inputs), np.array(inputs)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("name", ["reduce", "gather", "scatter"])
def test_what_a_rooted_operation_leaves_on_each_rank(name, in_place):
    route, buffers, inputs = loaded(name, "shard_map", in_place)
    own_parts = np.repeat(np.eye(3, dtype=bool), 4, 1)
    want = inputs.copy() if in_place else np.zeros((3, 12), np.int32)
    if name == "reduce":
        want[1] = inputs.sum(0)
    elif name == "gather":
        want[1] = inputs[own_parts] if in_place else inputs.ravel()
    elif in_place:
        want[own_parts] = inputs[1]
    else:
        want = inputs[1].reshape(3, 4)
    assert np.array(route.read(route.run(buffers))).tolist() == want.tolist()


@pytest.mark.exhaustive
@pytest.mark.parametrize("via", ["shard_map", "pmap", "list"])
@pytest.mark.parametrize("name", NAMES.split())
def test_in_place_reuses_the_larger_buffer_and_compiles_once(name, via, caplog):
    route, buffers, inputs = loaded(name, via, True)
    addresses = [part.unsafe_buffer_pointer() for part in route.read(buffers)]
    result = jax.block_until_ready(route.run(buffers))
    assert inputs.shape == (3, 12)
    assert all(buffer.is_deleted() for buffer in buffers)
    assert [part.unsafe_buffer_pointer() for part in route.read(result)] == addresses
    with jax.log_compiles():
        jax.block_until_ready(route.run(result))
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(("name", "rank"), [("gather", 0), ("reduce_scatter", 2)])
def test_a_wrong_element_in_place_only_is_named(run, monkeypatch, name, rank):
    def faulty(trial, buffer, received, position, correct=routes._kept):
        return correct(trial, buffer, received, position).at[7].add(position == rank)

    def kept(trial, *arguments, correct=routes._kept):
        return (faulty if trial.in_place else correct)(trial, *arguments)

    monkeypatch.setattr(routes, "_kept", kept)
    status, _, text = run(f"{name} -b 1K -e 1K")
    output = parse(text)
    assert (status, output.out_of_bounds) == (1, "1 FAILED")
    assert [(row[8], row[12]) for row in output.rows] == [("0", "1")]
    (line,) = re.findall(r"WRONG: .*", text)
    assert re.search(rf"in place: rank {rank} .* on {socket.gethostname()}.* index 7:", line)


def test_the_last_lines_do_not_hide_an_earlier_operation(run, clock, intercept, monkeypatch):
    monkeypatch.setenv("NCCL_TESTS_MIN_BW", "1e-5")
    clock.cost = lambda trial: 1.0 if trial.collective == "sendrecv" else 1e-3
    intercept(lambda trial, xs: [xs[0] + 1] if trial.collective == "broadcast" else xs)
    status, _, text = run("all -g 2 -b 64 -e 64")
    output = parse(text)
    assert (status, output.out_of_bounds, output.bandwidth_verdict) == (1, "64 FAILED", "FAILED")


@pytest.mark.parametrize("queues", [False, True])
def test_m_operations_are_timed_as_one_and_divided(run, clock, monkeypatch, queues):
    monkeypatch.setattr(Trial, "can_queue", queues)
    status, (row,), _ = run("sendrecv -g 1 -b 1K -e 1K -c 0 -w 1 -n 2 -m 5")
    assert (status, row[5], row[9]) == (0, "1000.00", "1000.00")
    iterations = 1 + 2 * (1 + queues)
    assert clock.now == pytest.approx(2 * (1 + 5 * iterations) * 1e-3)


@pytest.mark.parametrize(("average", "time"), [(0, 20), (1, 30), (2, 10), (3, 60)])
def test_a_chooses_among_the_times_of_the_processes(run, monkeypatch, average, time):
    times = np.array([20.0, 60.0, 10.0])
    monkeypatch.setattr(measuring._Runner, "microseconds", lambda self, operations: times)
    _, (row,), _ = run(f"all_reduce -g 3 -b 1K -e 1K -c 0 -a {average}")
    assert (float(row[5]), float(row[9])) == (time, time)


@pytest.mark.parametrize(
    ("least", "status", "verdict"), [("1.11e-3", 0, "OK"), ("0.00112", 1, "FAILED"), ("", 0, "")]
)
def test_min_bw_allows_nine_tenths(run, clock, monkeypatch, least, status, verdict):
    monkeypatch.setenv("NCCL_TESTS_MIN_BW", least)
    got, _, text = run("sendrecv -g 1 -b 1000 -e 1000 -c 0")
    output = parse(text)
    assert (got, output.bandwidth, output.bandwidth_verdict) == (status, 0.001, verdict)
    assert output.out_of_bounds == "0 OK"


@pytest.mark.parametrize("least", ["fast", "-1", "nan", "inf", "10 GB/s"])
def test_a_min_bw_that_is_no_bandwidth_is_refused(run, monkeypatch, least):
    monkeypatch.setenv("NCCL_TESTS_MIN_BW", least)
    status, _, text = run("all_reduce")
    assert (status, "NCCL_TESTS_MIN_BW must be a number" in text) == (2, True)
