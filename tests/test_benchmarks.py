"""The benchmark harness's logic. Nothing here depends on how long anything takes."""

import json
import sys
import types

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import harness, ops, report
from benchmarks.harness import Comparison
from maxjax import Tensor

ROW = Comparison("work", {"maxjax": [0.002, 0.009, 0.004], "peer": [0.001, 0.003, 0.008]})


@pytest.fixture(autouse=True)
def _no_pause(monkeypatch):
    monkeypatch.setattr(harness, "PAUSE", 0)


def test_contenders_take_turns_to_go_first():
    order = []
    measures = {name: lambda name=name: order.append(name) or len(order) for name in "abc"}
    assert harness.alternate(measures, 2) == {"a": [1, 6], "b": [2, 4], "c": [3, 5]}


def test_a_ratio_is_taken_within_each_round():
    assert ROW.ratio("peer") == pytest.approx((2, 0.5, 3))


def test_geometric_mean():
    rows = [Comparison("", {"maxjax": [cost], "peer": [1]}) for cost in (0.5, 8)]
    assert harness.geometric_mean("", rows, {}).ratio("peer").median == pytest.approx(2)


def test_results_of_any_library_can_agree():
    ones = Tensor([1.0, 1.0]), jnp.ones(2, jnp.bfloat16), torch.ones(2).bfloat16(), [1, 1.00001]
    harness.check_agreement("ones", dict(enumerate(ones)))


@pytest.mark.parametrize("wrong", [[1, 1.01], [1, np.nan], [[1, 1]]])
def test_a_disagreement_names_the_peer(wrong):
    with pytest.raises(AssertionError, match=r"ones: maxjax .* peer"):
        harness.check_agreement("ones", {"maxjax": [1, 1], "peer": wrong})


def test_a_cell_has_the_median_and_the_range():
    assert report.table([ROW]).splitlines()[-1] == "| work | 4.00 ms | 2.00 (0.50–3.00) |"


def test_rows_with_different_peers_get_a_line_for_each():
    other = Comparison("memory", {"maxjax": [3e6], "a": [1e6], "b": [6e6]}, unit="B")
    assert report.table([ROW, other]).splitlines()[-2:] == [
        "| memory | 3.00 MB | a | 3.00 (3.00–3.00) |",
        "|  |  | b | 0.50 (0.50–0.50) |",
    ]


def test_the_command_writes_tables_samples_and_charts(monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    monkeypatch.setitem(sys.modules, "benchmarks.models", types.SimpleNamespace(run=lambda: [ROW]))
    command.main(["models", "--output", str(tmp_path)])
    (row,) = json.loads((tmp_path / "results.json").read_text())["parts"]["models"]
    assert (row["samples"], row["ratios"]["peer"]["median"]) == (ROW.samples, 2)
    assert report.table([ROW]) in (tmp_path / "results.md").read_text("utf-8")
    assert (tmp_path / "models.png").read_bytes().startswith(b"\x89PNG")


def test_an_unknown_part_is_refused(capsys):
    with pytest.raises(SystemExit):
        command.main(["opps"])
    assert "'opps' is none of the parts: ops," in capsys.readouterr().err


@pytest.mark.parametrize("name", ["top_k 50, bfloat16", "transposed conv 4×4, stride 2"])
def test_pytorch_is_given_the_same_work(name):
    if harness.torch_device() == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch cannot use the GPU")
    (workload,) = (workload for workload in ops.WORKLOADS if workload.name == name)
    with harness.true_float32():
        calls = ops.calls(workload, workload.sizes[0])
        harness.check_agreement(name, {who: call() for who, call in calls.items()})
