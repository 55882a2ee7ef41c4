"""What a notebook shows."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from maxjax import DeviceRef, DType, Graph, Tensor, TensorType, nn
from maxjax import functional as F

pytestmark = pytest.mark.bulk

CPU = DeviceRef.CPU()
NOTEBOOKS = sorted(Path(__file__).parent.parent.glob("notebooks/*.ipynb"))


def test_tensor_shows_its_type_and_values():
    shown = Tensor(np.array([[1, 2], [3, 4]], np.int32), device=CPU)._repr_html_()
    assert "int32[2, 2] on cpu:0" in shown
    assert "[1 2\n 3 4]" in shown


def test_lazy_tensors_stay_lazy():
    with F.lazy():
        layer = nn.Linear(10**6, 10**6)
    assert "&lt;unrealized&gt;" in layer.weight._repr_html_()
    assert "1,000,001,000,000 parameters" in layer._repr_html_()
    assert not layer.weight.real and not layer.bias.real


def test_tied_parameters_count_once():
    with F.lazy():
        model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    assert "with 6 parameters" in model._repr_html_()
    assert "1.weight  float32[3, 2]" in model._repr_html_()


def test_users_text_is_escaped():
    class Labelled(nn.Module):
        def __rich_repr__(self):
            yield "label", "<i>"

    with Graph("<i>", input_types=[TensorType(DType.float32, ["n"], CPU)]) as graph:
        assert "float32[n] on cpu:0" in F.relu(graph.inputs[0])._repr_html_()
    for shown in (graph._repr_html_(), Labelled()._repr_html_()):
        assert "&lt;i&gt;" in shown and "<i>" not in shown


def test_leaves_that_are_no_arrays_fall_back_to_text():
    layer = jax.tree.map(lambda _: "frozen", nn.LayerNorm(2))
    assert layer._repr_html_() is None
    assert layer.weight._repr_html_() is None


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_are_stored_without_outputs(path):
    assert not any(cell.get("outputs") for cell in json.loads(path.read_text())["cells"])
