"""Which files of a folder count, and what happens when one changes."""

import copy
import json

import numpy as np
import pytest
from safetensors.numpy import save, save_file

from maxjax import DeviceRef, DType, nn
from maxjax.graph import nn as graph_nn
from maxjax.graph.weights import load_weights
from tests.quantized import write_gguf

pytestmark = pytest.mark.bulk

FIRST, SECOND = (f"model-0000{i}-of-00002.safetensors" for i in (1, 2))
INDEX = "model.safetensors.index.json"


def fill(folder, files):
    for name, contents in files.items():
        if name.endswith(".json"):
            (folder / name).write_text(json.dumps({"weight_map": contents}))
        else:
            save_file({key: np.array(x) for key, x in contents.items()}, folder / name)
    return folder


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": {"a": 1, "b": 2}, INDEX: {"a": FIRST}},
        {"model.safetensors": {"a": 1, "b": 2}, INDEX: {"a": FIRST}, FIRST: {"a": 0}},
        {"unet.safetensors": {"a": 1, "b": 2}, "unet.safetensors.index.json": {"a": FIRST}},
        {FIRST: {"a": 1, "b": 0}, SECOND: {"a": 0, "b": 2}, INDEX: {"a": FIRST, "b": SECOND}},
        {FIRST: {"a": 1}, SECOND: {"b": 2}, "._x.safetensors": {"a": 0}},
    ],
)
def test_the_checkpoint_of_a_folder(tmp_path, files):
    weights = load_weights(fill(tmp_path, files))
    assert {name: np.asarray(x).item() for name, x in weights.items()} == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"x.safetensors": {"a": 1}, "y.safetensors": {"b": 2}}, "'x.safetensors', 'y.safe"),
        ({"x.safetensors": {"a": 1}, "x.gguf": {}}, "several checkpoints"),
        ({FIRST: {}, SECOND: {}, "model-00001-of-00001.safetensors": {}}, "several checkpoints"),
        ({FIRST: {"a": 1}, SECOND: {"a": 2}}, "hold 'a', and no index"),
        ({FIRST: {"a": 1}, INDEX: {"a": FIRST, "b": FIRST}}, "has no tensor 'b'"),
    ],
)
def test_a_folder_that_leaves_a_doubt_is_refused(tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        load_weights(fill(tmp_path, files))


def test_items_stop_at_a_dot(tmp_path):
    weights = load_weights(fill(tmp_path, {"x.safetensors": {"h.1": 0, "h.1.w": 0, "h.12.w": 0}}))
    assert sorted(dict(weights.h[1].items())) == ["h.1", "h.1.w"]


@pytest.mark.parametrize("suffix", [".safetensors", ".gguf"])
@pytest.mark.parametrize("rows", [1, 64])
def test_a_file_that_is_written_to_gives_its_old_values_or_an_error(tmp_path, suffix, rows):
    path, old = tmp_path / f"x{suffix}", np.ones((64, 64), np.float32)

    def write(x):
        tensors = {"weight": x}
        write_gguf(path, tensors) if suffix == ".gguf" else path.write_bytes(save(tensors))

    write(old)
    weights, layer = load_weights(path), nn.Linear(64, 64, bias=False)
    graph_layer = graph_nn.Linear(64, 64, DType.float32, DeviceRef.CPU())
    for receiver in (layer, graph_layer):
        receiver.load_state_dict(weights)
    read = [layer.weight, graph_layer.state_dict()["weight"], weights.weight.data()]
    write(-old[:rows])
    for x in read:
        np.testing.assert_array_equal(x, old)
    for stale in (weights, copy.deepcopy(weights)):
        with pytest.raises(ValueError, match=f"x{suffix} was written to"):
            layer.load_state_dict(stale)


def test_a_file_that_is_replaced_keeps_its_values(tmp_path):
    fill(tmp_path, {"x.safetensors": {"a": 1}, "y.safetensors": {"a": 2}})
    weights = load_weights(tmp_path / "x.safetensors")
    (tmp_path / "y.safetensors").replace(tmp_path / "x.safetensors")
    assert np.asarray(weights.a) == 1
