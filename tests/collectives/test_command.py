import json

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from maxjax import collectives
from maxjax.collectives import __main__ as command
from maxjax.collectives._trials import Trial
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
    assert text.count("Avg bus bandwidth") == 4
    counts = ["256", "64", "64", "256"]
    assert [row[:3] + row[6:] for row in rows] == [["1024", n, "float32", "0"] for n in counts]

    saved = json.loads(path.read_text())
    assert (saved["passed"], saved["ranks"], saved["via"]) == (True, 4, via)
    factors = {"all_reduce": 1.5, "all_gather": 0.75, "reduce_scatter": 0.75, "broadcast": 1}
    for table, printed, name in zip(saved["results"], rows, factors, strict=True):
        (row,) = table["rows"]
        assert table["collective"] == name
        assert row["algbw"] == pytest.approx(1024 / row["time_us"] / 1000)
        assert table["avg_busbw"] == row["busbw"] == pytest.approx(row["algbw"] * factors[name])
        figures = [row["time_us"], row["algbw"], row["busbw"]]
        assert list(map(float, printed[3:6])) == pytest.approx(figures, rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        ("all_reduce -b 64 -e 2k -f 4", [64, 256, 1024]),
        ("all_reduce -b 512 -e 1.25K -i 512", [512, 1024]),
        ("all_gather -b 1 -e 100 -f 100", [16, 96]),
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
    assert (status, row[2], row[6]) == (0, dtype, "0")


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
    assert (status, row[6]) == (1, "1")
    assert f"FAILED: {name} got 1 of its elements wrong" in text


def test_low_bandwidth_fails_even_unchecked(run):
    status, (row,), text = run("all_reduce -b 1K -e 1K -c 0 --min-busbw 1e9")
    assert (status, row[6]) == (1, "N/A")
    assert "under the minimum" in text


def test_plot(run, tmp_path):
    pytest.importorskip("matplotlib")
    status, _, _ = run("all_reduce -b 1K -e 2K --plot", str(tmp_path / "plot.png"))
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
        ("--num-processes 2", "needs --process-id"),
        ("--num-processes 2 --process-id 2", "must be less than"),
        ("--coordinator 127.0.0.1", "HOST:PORT"),
    ],
)
def test_what_cannot_run_is_refused_before_any_row(run, arguments, message):
    status, rows, text = run(f"all_reduce {arguments}")
    assert (status, rows) == (2, [])
    assert message in text
