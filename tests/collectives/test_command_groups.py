import json

import pytest

from maxjax.collectives._command import variables
from tests.collectives.output import parse

pytestmark = pytest.mark.bulk


@pytest.mark.parametrize(
    ("variable", "text", "groups"),
    [
        ("SPLIT", "AND 0x1", "0246 1357"),
        ("SPLIT", "&0b110", "01 23 45 67"),
        ("SPLIT", "OR 5", "0145 2367"),
        ("SPLIT", "| 0XF", "01234567"),
        ("SPLIT", "mod4", "04 15 26 37"),
        ("SPLIT", "% 08", "0 1 2 3 4 5 6 7"),
        ("SPLIT", " DIV 4 ", "0123 4567"),
        ("SPLIT", "/2", "01 23 45 67"),
        ("SPLIT", "", "01234567"),
        ("SPLIT_MASK", "0x0", "01234567"),
        ("SPLIT_MASK", "10", "0145 2367"),
    ],
)
def test_ranks_with_the_same_result_form_a_group(monkeypatch, variable, text, groups):
    monkeypatch.setenv(f"NCCL_TESTS_{variable}", text)
    assert " ".join("".join(map(str, group)) for group in variables.split().groups(8)) == groups


def test_the_mask_wins(monkeypatch):
    monkeypatch.setenv("NCCL_TESTS_SPLIT", "DIV 2")
    monkeypatch.setenv("NCCL_TESTS_SPLIT_MASK", "1")
    assert variables.split().groups(4) == ((0, 2), (1, 3))


@pytest.mark.parametrize(
    ("variable", "text", "arguments", "message"),
    [
        *(
            ("SPLIT", text, "all", "NCCL_TESTS_SPLIT must be AND, OR, MOD or DIV")
            for text in ("XOR 1", "MOD", "2", "MOD -2", "MOD 2.0", "MOD 2 x", "AND 0b2", "OR 0x")
        ),
        ("SPLIT", "MOD 0", "all", "divides by zero"),
        ("SPLIT", "/0x0", "all", "divides by zero"),
        ("SPLIT", "MOD 3", "all", "groups of unequal size: 1 and 2"),
        ("SPLIT", "MOD 2", "gather -r 2", "less than the 2 ranks of a group"),
        ("SPLIT", "MOD 4", "pairs", "2 devices or more in a group"),
        ("SPLIT_MASK", "AND 1", "all", "NCCL_TESTS_SPLIT_MASK must be a number"),
    ],
)
def test_groups_that_cannot_run_are_refused(run, monkeypatch, variable, text, arguments, message):
    monkeypatch.setenv(f"NCCL_TESTS_{variable}", text)
    status, rows, output = run(arguments)
    assert (status, rows) == (2, [])
    assert message in output


def test_sizes_roots_and_bandwidth_are_those_of_one_group(run, clock, monkeypatch, tmp_path):
    monkeypatch.setenv("NCCL_TESTS_SPLIT", "OR 6")
    path, flags = tmp_path / "results.json", "gather -g 6 -b 1000 -e 1000 -r 2"
    status, _, text = run(f"{flags} --json", str(path))
    output = parse(text)
    assert (status, [rank.group for rank in output.ranks]) == (0, [6, 7] * 3)
    assert [row[:5] for row in output.rows] == [["960", "80", "float", "none", "2"]]
    assert output.bandwidth == pytest.approx(960e-6 * 2 / 3)
    saved = json.loads(path.read_text())
    assert saved["groups"] == [[0, 2, 4], [1, 3, 5]]
    groups = saved["results"][0]["rows"][0]["groups"]
    assert [(x["group"], round(x["p50"])) for x in groups] == [(6, 1000), (7, 1000)]

    assert run(f"{flags} --baseline", str(path))[0] == 0
    monkeypatch.setenv("NCCL_TESTS_SPLIT", "DIV 3")
    status, _, text = run(f"{flags} --baseline", str(path))
    assert (status, "ran in other groups" in text) == (2, True)


def test_pairs_keeps_within_the_groups(run, clock, monkeypatch):
    monkeypatch.setenv("NCCL_TESTS_SPLIT", "MOD 2")
    status, rows, _ = run("pairs -e 1000 -c 0")
    timed = [[target for target, cell in enumerate(row[1:]) if cell != "-"] for row in rows]
    assert (status, timed) == (0, [[2], [3], [0], [1]])


@pytest.mark.parametrize("via", ["pmap", "list"])
def test_the_other_routes_run_a_program_for_each_group(run, monkeypatch, via):
    monkeypatch.setenv("NCCL_TESTS_SPLIT", "MOD 2")
    status, (row,), text = run(f"gather -b 64 -e 64 -r 1 --via {via}")
    assert (status, row[:2], row[8], row[12]) == (0, ["64", "8"], "0", "0")
    assert "Note: on CPUs the groups of a process take turns" in text


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("split", "size", "via"),
    [
        ("MOD 2", 3, "shard_map"),
        ("DIV 2", 2, "shard_map"),
        ("MOD 6", 1, "shard_map"),
        ("DIV 2", 2, "pmap"),
        ("MOD 2", 3, "list"),
    ],
)
def test_every_operation_in_groups(run, monkeypatch, split, size, via):
    monkeypatch.setenv("NCCL_TESTS_SPLIT", split)
    status, rows, _ = run(f"all -b 1000 -e 1000 -g 6 -r all -m 2 -d int64 --via {via}")
    assert (status, len(rows)) == (0, 5 + 4 * size)
    assert {(row[8], row[12]) for row in rows} == {("0", "0")}
