import itertools
import json
import re
import socket
import threading
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from maxjax import collectives
from maxjax.collectives._command import progress, values
from maxjax.collectives._command.trials import Trial
from tests.collectives.ranks import cpus

pytestmark = pytest.mark.bulk


@pytest.mark.parametrize("via", ["shard_map", "pmap", "list"])
def test_every_collective_by_every_route(run, via, tmp_path):
    path = tmp_path / "results.json"
    status, rows, text = run(f"all -b 1K -e 1K -c 2 -r 2 --via {via} --json", str(path))
    assert status == 0
    assert "No GPU found: using 4 CPU devices" in text
    assert text.count("Avg bus bandwidth") == 9
    assert re.findall(r"Note: (\w+) runs as", text) == ["broadcast", "reduce", "gather", "scatter"]
    expected = {
        "all_reduce": ("256 sum -1", 1.5),
        "all_gather": ("64 none -1", 0.75),
        "reduce_scatter": ("64 sum -1", 0.75),
        "broadcast": ("256 none 2", 1),
        "all_to_all": ("64 none -1", 0.75),
        "sendrecv": ("256 none -1", 1),
        "reduce": ("256 sum 2", 1),
        "gather": ("64 none 2", 0.75),
        "scatter": ("64 none 2", 0.75),
    }
    assert {(row[0], row[2], row[8], row[12]) for row in rows} == {("1024", "float", "0", "0")}

    saved = json.loads(path.read_text())
    assert (saved["passed"], saved["ranks"], saved["via"]) == (True, 4, via)
    assert saved["hosts"] == [socket.gethostname()]
    for table, printed, name in zip(saved["results"], rows, expected, strict=True):
        (row,), (columns, factor) = table["rows"], expected[name]
        assert (table["collective"], row["type"]) == (name, "float32")
        assert " ".join([printed[1], *printed[3:5]]) == columns
        assert table["avg_busbw"] == pytest.approx((row["busbw"] + row["in_place"]["busbw"]) / 2)
        for half, cells in ((row, printed[5:8]), (row["in_place"], printed[9:12])):
            algbw = 1024 / half["time_us"] / 1000
            figures = [half["time_us"], algbw, algbw * factor]
            assert [half["time_us"], half["algbw"], half["busbw"]] == pytest.approx(figures)
            assert list(map(float, cells)) == pytest.approx(figures, rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        ("all_reduce -b 64 -e 2k -f 4", [64, 256, 1024]),
        ("all_reduce -b 512 -e 1.25K -i 512", [512, 1024]),
        ("all_gather -b 1 -e 100 -f 100", [64, 64]),
        ("reduce_scatter -b 1000 -e 1000 -d int8", [960]),
        ("alltoall -b 1000 -e 1000", [960]),
        ("gather -b 1000 -e 1000", [960]),
        ("scatter -b 1 -e 1 -d double", [64]),
        ("sendrecv -b 1001 -e 1001", [1000]),
    ],
)
def test_sizes(run, arguments, sizes):
    status, rows, _ = run(arguments)
    assert (status, [int(row[0]) for row in rows]) == (0, sizes)


@pytest.mark.parametrize("name", ["bfloat16", "half", "int8", "uint64"])
def test_the_check_is_exact_in_each_dtype(run, name):
    status, (row,), text = run(f"all_reduce -b 8K -e 8K -g 8 -d {name}")
    assert (status, row[2], row[8], row[12]) == (0, name, "0", "0")
    assert ("is one collective, with elements widened" in text) == (name in ("bfloat16", "half"))


def test_inputs_differ_by_rank_position_and_iteration():
    ranks = tuple(range(8))
    trial = Trial("all_reduce", "list", tuple(cpus(ranks)), (ranks,), np.dtype("bfloat16"), 256)
    inputs = np.concatenate([values.buffers(trial, seed) for seed in range(3)]).astype(np.float64)
    assert len(np.unique(inputs, axis=0)) == 24
    assert np.unique(inputs, axis=1).shape[1] == 128
    assert (inputs.min(), inputs.max()) == (1, 256 / 8)


@pytest.mark.parametrize("op", ["sum", "avg"])
@pytest.mark.parametrize(("dtype", "exact"), [("bfloat16", 256), ("int8", 127)])
def test_a_narrow_dtype_is_checked_on_more_ranks_than_it_can_count(dtype, exact, op):
    ranks = tuple(range(300))
    trial = Trial("all_reduce", "list", tuple(cpus()[:1]) * 300, (ranks,), np.dtype(dtype), 600, op)
    inputs = np.array(values.buffers(trial, 0)).astype(np.int64)
    assert inputs.sum(0).max() <= exact
    assert inputs.any(0).all() and inputs.any(1).all()
    want = getattr(inputs, op.replace("avg", "mean"))(0).astype(dtype)
    assert next(values.expected(trial, 0)).tolist() == want.tolist()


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
    assert (status, row[8], row[12]) == (1, "1", "1")
    assert f"FAILED: {name} got 2 of its elements wrong, on rank 3" in text
    found, _ = re.findall(r"rank (\d) .* 1 wrong.* index (\d+): got (\S+), expected (\S+)", text)
    rank, index, got, expected = map(float, found)
    assert (rank, index, got - expected) == (3, 63 if name == "reduce_scatter" else 255, 1)


@pytest.mark.parametrize(("dtype", "ranks"), [("bfloat16", 8), ("int8", 7), ("float", 3)])
def test_every_reduction(run, dtype, ranks):
    status, rows, _ = run(f"all_reduce -b 4K -e 4K -o all -g {ranks} -d {dtype}")
    assert status == 0
    assert [(row[3], row[8]) for row in rows] == [
        (op, "0") for op in ("sum", "prod", "min", "max", "avg")
    ]


@pytest.mark.parametrize(
    ("via", "dtype"),
    [
        ("shard_map", "int8"),
        pytest.param("pmap", "bfloat16", marks=pytest.mark.exhaustive),
        pytest.param("list", "uint64", marks=pytest.mark.exhaustive),
    ],
)
def test_reduce_scatter_takes_every_reduction(run, via, dtype):
    status, rows, text = run(f"reduce_scatter -b 1K -e 1K -o all -g 3 -d {dtype} --via {via}")
    assert status == 0
    assert [(row[0], row[3], row[8], row[12]) for row in rows] == [
        ("1008", op, "0", "0") for op in ("sum", "prod", "min", "max", "avg")
    ]
    noted = re.findall(r"Note: (\w+) of .* is an all-to-all and a local reduction", text)
    assert (noted, "all-gather" in text) == (["prod", "min", "max", "avg"], False)


def test_every_rank_is_the_root_in_turn(run):
    status, rows, _ = run("reduce -b 1K -e 1K -g 3 -o max -r all")
    assert (status, [row[3:5] for row in rows]) == (0, [["max", root] for root in "012"])


def test_pairs_names_the_link_that_stays_slow(run, clock, tmp_path):
    costs = {(2, 1): itertools.repeat(1e-2), (0, 1): iter([1e-2] * 3)}
    clock.cost = lambda trial: next(costs.get(trial.link, iter([])), 1e-3)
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


ONE_ROW = "sendrecv -g 2 -b 1K -e 1K -c 0 --via list"


def test_a_run_is_held_to_its_baseline(run, clock, tmp_path):
    path = str(tmp_path / "before.json")
    assert run(f"{ONE_ROW} --json", path)[0] == 0
    clock.cost = lambda trial: 1.2e-3
    status, _, text = run(f"{ONE_ROW} --baseline", path)
    assert status == 1
    assert "took 1200.0 us, 20% slower than the baseline's 1000.0 us" in text
    assert "in place took 1200.0 us" in text
    assert run(f"{ONE_ROW} --tolerance 0.25 --baseline", path)[0] == 0
    for flags, message in [("-d int8", "no row in common"), ("-g 3", "ran on 2 cpu ranks")]:
        status, rows, text = run(f"{ONE_ROW} {flags} --baseline", path)
        assert (status, rows, message in text) == (2, [], True)


@pytest.mark.parametrize("columns", [{}, {"redop": "none", "root": 0}])
def test_a_file_of_an_earlier_release_is_a_baseline(run, clock, tmp_path, columns):
    row = {"size": 1024, "count": 256, "type": "float32", "time_us": 1000.0, **columns}
    results = [{"collective": "broadcast", "rows": [row]}]
    path = tmp_path / "before.json"
    path.write_text(json.dumps({"platform": "cpu", "ranks": 2, "results": results}))
    for out_of_place, expected in ((1e-3, 0), (2e-3, 1)):
        clock.cost = lambda trial, seconds=out_of_place: 1.0 if trial.in_place else seconds
        status, _, text = run("broadcast -g 2 -b 1K -e 1K -c 0 --baseline", str(path))
        assert (status, "The baseline has 1 of 1 rows" in text) == (expected, True)


def test_a_baseline_from_before_parts_were_aligned_is_compared(run, clock, tmp_path):
    row = {"size": 1020, "count": 85, "type": "float32", "time_us": 500.0}
    results = [{"collective": "all_gather", "rows": [row]}]
    path = tmp_path / "before.json"
    path.write_text(json.dumps({"platform": "cpu", "ranks": 3, "results": results}))
    status, _, text = run("all_gather -g 3 -b 1K -e 1K -c 0 --baseline", str(path))
    assert (status, "1008 bytes of float32 took 1000.0 us, 100% slower" in text) == (1, True)


def test_duration_repeats_and_reports_the_spread(run, clock):
    costs = iter([0, 1, 0, 4, 0, 2])  # the first call of each pass is not timed
    clock.cost = lambda trial: 1e-3 if trial.in_place else next(costs, 1e-3)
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


def test_each_operation_restarts_the_timeout(run, intercept):
    steps = []
    intercept(lambda trial, result: steps.append(progress._steps[0]) or result)
    assert run("all_reduce -e 1K -m 5 -c 0")[0] == 0
    assert len(set(steps)) == len(steps) == 2 * (1 + 5)


def test_the_timeout_counts_from_the_last_step(monkeypatch):
    seconds, stalled = [], threading.Event()

    def a_second_later():
        seconds.append(len(seconds))
        if seconds[-1] <= 10:
            progress.step()
        return seconds[-1]

    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=a_second_later))
    monkeypatch.setattr(progress, "_POLL", 0)
    with progress.watched(3, stalled.set):
        assert stalled.wait(60)
    assert seconds[-1] == 11 + 3


def test_low_bandwidth_fails_even_unchecked(run):
    status, (row,), text = run("all_reduce -b 1K -e 1K -c 0 --min-busbw 1e9")
    assert (status, row[8]) == (1, "N/A")
    assert "under the minimum" in text


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["all_reduce", "pairs -g 2", "host"])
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
        ("-r last", "must be 0 or more, or all"),
        ("-t 2", "must be 1, got 2"),
        ("-m 0", "must be 1 or more"),
        ("-a 4", "invalid choice"),
        ("--cudagraph 1", "--cudagraph is a flag of nccl-tests that has no meaning here"),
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
