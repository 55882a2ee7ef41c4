import itertools
import json
import os
import re
import socket
import time
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from maxjax import collectives
from maxjax.collectives import __main__ as command
from maxjax.collectives._command import launchers, measuring
from maxjax.collectives._command.trials import Trial
from tests.collectives.ranks import cpus

pytestmark = pytest.mark.bulk


@pytest.fixture
def run(capsys, monkeypatch):
    """Returns the exit status, the table's rows and all the text."""
    monkeypatch.setattr(command, "accelerator_count", lambda: 0)

    def run(arguments, *more):
        try:
            status = command.main(["-g", "4", "-n", "1", "-w", "0", *arguments.split(), *more])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return status, [line.split() for line in out.splitlines() if line[0] != "#"], out + err

    return run


@pytest.mark.parametrize("via", ["shard_map", "pmap", "list"])
def test_every_collective_by_every_route(run, via, tmp_path):
    path = tmp_path / "results.json"
    status, rows, text = run(f"all -b 1K -e 1K -c 2 --via {via} --json", str(path))
    assert status == 0
    assert "No GPU found: using 4 CPU devices" in text
    assert re.findall(r"Rank \d: .* on (\S+)", text) == [socket.gethostname()] * 4
    assert text.count("Avg bus bandwidth") == 6
    assert "broadcast runs as an all-reduce" in text
    columns = ["256 sum -1", "64 none -1", "64 sum -1", "256 none 0", "64 none -1", "256 none -1"]
    assert [" ".join([row[1], *row[3:5]]) for row in rows] == columns
    assert {(row[0], row[2], row[8]) for row in rows} == {("1024", "float32", "0")}

    saved = json.loads(path.read_text())
    assert (saved["passed"], saved["ranks"], saved["via"]) == (True, 4, via)
    assert saved["hosts"] == [socket.gethostname()]
    factors = {"all_reduce": 1.5, "all_gather": 0.75, "reduce_scatter": 0.75, "broadcast": 1}
    factors |= {"all_to_all": 0.75, "sendrecv": 1}
    for table, printed, name in zip(saved["results"], rows, factors, strict=True):
        (row,) = table["rows"]
        assert table["collective"] == name
        assert row["algbw"] == pytest.approx(1024 / row["time_us"] / 1000)
        assert table["avg_busbw"] == row["busbw"] == pytest.approx(row["algbw"] * factors[name])
        figures = [row["time_us"], row["algbw"], row["busbw"]]
        assert list(map(float, printed[5:8])) == pytest.approx(figures, rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        ("all_reduce -b 64 -e 2k -f 4", [64, 256, 1024]),
        ("all_reduce -b 512 -e 1.25K -i 512", [512, 1024]),
        ("all_gather -b 1 -e 100 -f 100", [64, 64]),
        ("reduce_scatter -b 1000 -e 1000 -d int8", [960]),
        ("alltoall -b 1000 -e 1000", [960]),
        ("sendrecv -b 1001 -e 1001", [1000]),
    ],
)
def test_sizes(run, arguments, sizes):
    status, rows, _ = run(arguments)
    assert (status, [int(row[0]) for row in rows]) == (0, sizes)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("bfloat16", "bfloat16"), ("half", "float16"), ("int8", "int8"), ("uint64", "uint64")],
)
def test_the_check_is_exact_in_each_dtype(run, name, dtype):
    status, (row,), _ = run(f"all_reduce -b 8K -e 8K -g 8 -d {name}")
    assert (status, row[2], row[8]) == (0, dtype, "0")


def test_inputs_differ_by_rank_position_and_iteration():
    trial = Trial("all_reduce", "list", tuple(cpus(range(8))), np.dtype("bfloat16"), 256)
    inputs = np.array([trial.input(rank, i) for rank in range(8) for i in range(3)], np.float64)
    assert len(np.unique(inputs, axis=0)) == 24
    assert np.unique(inputs, axis=1).shape[1] == 128
    assert (inputs.min(), inputs.max()) == (1, 256 / 8)


@pytest.mark.parametrize(
    ("name", "function", "via"),
    [
        ("all_reduce", "allreduce_sum", "shard_map"),
        ("all_gather", "allgather", "pmap"),
        ("reduce_scatter", "reduce_scatter", "list"),
        ("broadcast", "distributed_broadcast", "list"),
    ],
)
def test_one_wrong_element_on_one_rank_fails(run, monkeypatch, name, function, via):
    correct = getattr(collectives, function)

    def faulty(*args, axis_name=None):
        results = correct(*args, axis_name=axis_name)
        spoiled = results[-1].at[-1].add(1)
        if axis_name:
            spoiled = jnp.where(lax.axis_index(axis_name) == 3, spoiled, results[-1])
        return [*results[:-1], spoiled]

    monkeypatch.setattr(collectives, function, faulty)
    status, (row,), text = run(f"{name} -b 1K -e 1K --via {via}")
    assert (status, row[8]) == (1, "1")
    assert f"FAILED: {name} got 1 of its elements wrong, on rank 3" in text
    (found,) = re.findall(r"rank (\d) .* 1 wrong.* index (\d+): got (\S+), expected (\S+)", text)
    rank, index, got, expected = map(float, found)
    assert (rank, index, got - expected) == (3, 63 if name == "reduce_scatter" else 255, 1)


@pytest.mark.parametrize(("dtype", "ranks"), [("bfloat16", 8), ("int8", 7), ("float", 3)])
def test_every_reduction(run, dtype, ranks):
    status, rows, _ = run(f"all_reduce -b 4K -e 4K -o all -g {ranks} -d {dtype}")
    assert status == 0
    assert [(row[3], row[8]) for row in rows] == [
        (op, "0") for op in ("sum", "prod", "min", "max", "avg")
    ]


@pytest.mark.parametrize("via", ["shard_map", "list"])
def test_any_rank_can_be_the_root(run, via):
    status, (row,), _ = run(f"broadcast -b 1K -e 1K -r 2 --via {via}")
    assert (status, row[4], row[8]) == (0, "2", "0")


@pytest.fixture
def clock(monkeypatch):
    """A clock that only the collectives of the list form move: 1 ms a call, or `cost[pairs]`."""
    clock = SimpleNamespace(now=0.0, cost={})
    correct = collectives.collective_permute

    def timed(inputs, pairs):
        clock.now += next(clock.cost.get(tuple(pairs), iter([])), 1e-3)
        return correct(inputs, pairs)

    monkeypatch.setattr(collectives, "collective_permute", timed)
    monkeypatch.setattr(measuring, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(command, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_pairs_names_the_link_that_stays_slow(run, clock, tmp_path):
    clock.cost = {((2, 1),): itertools.repeat(1e-2), ((0, 1),): iter([1e-2] * 3)}
    path, flags = tmp_path / "pairs.json", "pairs -g 3 -e 1000 --via list"
    status, rows, text = run(f"{flags} --json", str(path))
    assert status == 0
    assert [row[1:] for row in rows] == [
        ["-", "0.001", "0.001"],
        ["0.001", "-", "0.001"],
        ["0.001", "0.0001", "-"],
    ]
    assert re.findall(r"SLOW LINK: rank (\d) .* rank (\d) .* (\d+)%", text) == [("2", "1", "10")]
    assert json.loads(path.read_text())["results"][0]["slow_links"] == [[2, 1]]
    status, _, text = run(f"{flags} --min-busbw 0.0005")
    assert (status, re.findall(r"FAILED: link (. -> .)", text)) == (1, ["2 -> 1"])


RING = ((0, 1), (1, 0))
ONE_ROW = "sendrecv -g 2 -b 1K -e 1K -c 0 --via list"


def test_a_run_is_held_to_its_baseline(run, clock, tmp_path):
    path = str(tmp_path / "before.json")
    assert run(f"{ONE_ROW} --json", path)[0] == 0
    clock.cost[RING] = itertools.repeat(1.2e-3)
    status, _, text = run(f"{ONE_ROW} --baseline", path)
    assert status == 1
    assert "took 1200.0 us, 20% slower than the baseline's 1000.0 us" in text
    assert run(f"{ONE_ROW} --tolerance 0.25 --baseline", path)[0] == 0
    for flags, message in [("-d int8", "no row in common"), ("-g 3", "ran on 2 cpu ranks")]:
        status, rows, text = run(f"{ONE_ROW} {flags} --baseline", path)
        assert (status, rows, message in text) == (2, [], True)


def test_duration_repeats_and_reports_the_spread(run, clock):
    clock.cost[RING] = iter([0, 1, 0, 4, 0, 2])  # the first call of each pass is not timed
    status, _, text = run(f"{ONE_ROW} --duration 6")
    assert status == 0
    assert "over 3 passes" in text
    assert "min 1000000.0, median 2000000.0, max 4000000.0, spread 150.0%" in text


def test_a_refused_run_leaves_the_files_alone(run, tmp_path):
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    old.write_text("[1]")
    for path in (old, new):
        status, _, text = run("all_reduce -e 1K --json", str(path), "--baseline", str(old))
        assert (status, "not a file that --json wrote" in text) == (2, True)
    assert (old.read_text(), new.exists()) == ("[1]", False)


def test_a_crash_is_not_a_wrong_element(run, monkeypatch):
    monkeypatch.setattr(collectives, "allreduce_sum", None)
    assert run("all_reduce -e 1K")[0] == 2


MPI_5 = "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_RANK=1"
BATCH = "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0"
SRUN = f"{BATCH} SLURM_STEP_NODELIST=127.0.0.1 SLURM_PROCID=3 SLURM_LOCALID=1"


@pytest.fixture
def launch(monkeypatch):
    """Sets a launcher's variables, and returns what stands in for JAX's joining."""
    monkeypatch.setattr(jax.distributed, "initialize", initialize := mock.Mock())
    monkeypatch.setattr(launchers.importlib.util, "find_spec", lambda name: None)
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "JAX_COORDINATOR")):
            monkeypatch.delenv(name)

    def launch(variables):
        for variable in variables.split():
            monkeypatch.setenv(*variable.split("="))
        return initialize

    return launch


@pytest.mark.parametrize(
    ("variables", "flags", "coordinator", "detection"),
    [
        (SRUN, "", None, "slurm"),
        (f"{SRUN} SLURM_NTASKS=9 SLURM_STEP_NUM_TASKS=4", "", None, "slurm"),
        (f"{BATCH} {MPI_5} OMPI_MCA_orte_hnp_uri=0.0;tcp://127.0.0.1:1", "", None, "ompi"),
        (MPI_5, "--coordinator 127.0.0.1:7", "127.0.0.1:7", "deactivate"),
        (f"{MPI_5} OMPI_COMM_WORLD_LOCAL_SIZE=4", "", "127.0.0.1:29500", "deactivate"),
    ],
)
def test_cluster_takes_the_launchers_job(run, launch, variables, flags, coordinator, detection):
    initialize = launch(variables)
    assert run(f"all_reduce -e 1K -g 2 --cluster {flags}")[0] == 0
    assert initialize.call_args.args == (coordinator, 4, 3, [2, 3])
    assert initialize.call_args.kwargs["cluster_detection_method"] == detection


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        ("", "--cluster", "start it with srun or mpirun"),
        (BATCH, "--cluster", "start it with srun"),
        (MPI_5, "--cluster", "Give --coordinator"),
        ("SLURM_PROCID=1", "--cluster", "SLURM_NTASKS must be a number"),
        (MPI_5, "", "one of 4 processes"),
        (SRUN, "", "Give --cluster"),
        ("PMI_SIZE=2 PMI_RANK=0", "", "--process-id $PMI_RANK"),
        ("WORLD_SIZE=2 RANK=1", "", "--process-id $RANK"),
    ],
)
def test_a_job_that_is_not_joined_does_not_pass(run, launch, variables, flags, message):
    initialize = launch(variables)
    status, rows, text = run(f"all_reduce -e 1K {flags}")
    assert (status, rows, initialize.called) == (2, [], False)
    assert message in text


@pytest.mark.parametrize(
    ("variables", "flags"),
    [
        (MPI_5, "--num-processes 1"),
        (BATCH, ""),
        ("SLURM_NTASKS=4", ""),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=1", ""),
    ],
)
def test_a_process_that_is_meant_to_be_alone_runs(run, launch, variables, flags):
    initialize = launch(variables)
    status, _, text = run(f"all_reduce -e 1K {flags}")
    assert (status, initialize.called) == (0, False)
    assert ("use srun and --cluster" in text) == (variables == BATCH)


@pytest.mark.exhaustive
def test_the_timeout_is_for_one_iteration_and_not_for_all(run, monkeypatch):
    def slow(inputs, correct=collectives.allreduce_sum):
        time.sleep(0.1)
        return correct(inputs)

    monkeypatch.setattr(collectives, "allreduce_sum", slow)
    monkeypatch.setattr(command.job, "time_out", time_out := mock.Mock())
    assert run("all_reduce -e 1K --via list -n 25 -T 2")[0] == 0
    assert not time_out.called


def test_low_bandwidth_fails_even_unchecked(run):
    status, (row,), text = run("all_reduce -b 1K -e 1K -c 0 --min-busbw 1e9")
    assert (status, row[8]) == (1, "N/A")
    assert "under the minimum" in text


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["all_reduce", "pairs -g 2"])
def test_plot(run, tmp_path, name):
    pytest.importorskip("matplotlib")
    status, _, _ = run(f"{name} -b 1K -e 2K --plot", str(tmp_path / "plot.png"))
    assert status == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-b 1K -e 1000000G", "does not fit in memory"),
        ("-b 1 -e 1000000G -i 1", "does not fit in memory"),
        ("-b 2K -e 1K", "-b must not exceed -e"),
        ("-b 1X", "must be a size such as"),
        ("-b 0", "must be a size such as"),
        ("-f 1", "must be 2 or more"),
        ("-f 2 -i 1K", "not allowed with"),
        ("-n 0", "must be 1 or more"),
        ("-d bool", "invalid choice"),
        ("-g 99", "asks for 99 devices"),
        ("--min-busbw nan", "must be 0 or more"),
        ("--json no/such/folder.json", "folder that exists"),
        ("--json .", "cannot be written"),
        ("--baseline no/such.json", "cannot be read"),
        ("--tolerance 0.2", "needs --baseline"),
        ("--duration -1", "must be 0 or more"),
        ("-r 4", "less than the 4 ranks"),
        ("-t 2", "-t is a flag of nccl-tests that has no meaning here"),
        ("--cudagraph 1", "no meaning here"),
        *((f"-{letter} 1", "no meaning here") for letter in "IKuDV"),
        ("-T 0", "must be 1 or more"),
        ("--cluster --process-id 0", "takes the place of"),
        ("--coordinator 127.0.0.1:99999", "HOST:PORT"),
        ("--num-processes 2", "needs --process-id"),
        ("--num-processes 2 --process-id 2", "must be less than"),
        ("--coordinator 127.0.0.1", "HOST:PORT"),
    ],
)
def test_what_cannot_run_is_refused_before_any_row(run, arguments, message):
    status, rows, text = run(f"all_reduce {arguments}")
    assert (status, rows) == (2, [])
    assert message in text
