"""Loading never reads bytes in another encoding, and never makes a finite weight infinite."""

import pickle

import numpy as np
import pytest

from maxjax import DeviceRef, DType, Graph, InferenceSession, TensorType, nn
from maxjax import functional as F
from maxjax.graph import Weight, ops
from maxjax.graph import nn as graph_nn
from maxjax.graph.weights import load_weights
from maxjax.tensor import default_dtype
from tests.quantized import assert_product, blocks, normal, write_gguf

pytestmark = pytest.mark.bulk

CPU = DeviceRef.CPU()
DATA, MATRIX = blocks("Q4_K", 2, 256)  # Q4_0 has as many bytes
X, ROW = normal(1, 256), TensorType("float32", [1, 256], CPU)
MISREAD = "'weight' holds Q4_K, but would be read as Q4_0"


def graph_linear(encoding):
    return graph_nn.Linear(256, 2, DType.uint8, CPU, quantization_encoding=encoding)


@pytest.fixture
def states(tmp_path):
    """Each way in which a Q4_K weight is given out."""
    file = load_weights(write_gguf(tmp_path / "x.gguf", {"weight": ("Q4_K", DATA)}))
    file.weight.allocate()
    module, layer = nn.Linear(256, 2, bias=False), graph_linear("q4_k")
    module.load_state_dict(file)
    layer.load_state_dict({"weight": DATA})
    of_module = [module.state_dict(), dict(module.map_parameters(lambda _, x: x + 0).parameters)]
    of_module.append(pickle.loads(pickle.dumps(of_module[0])))
    return [*of_module, file, file.allocated_weights, layer.state_dict()]


def test_a_module_takes_an_encoding_but_no_other_modules_bytes(states):
    for state in states:
        module = nn.Linear(256, 2, bias=False)
        module.load_state_dict(state)
        assert_product(module(X).to_numpy(), X, MATRIX)
    other = nn.quantize(nn.Linear(256, 2, bias=False), "q4_0")
    for state in states[:3]:
        with pytest.raises(ValueError, match=MISREAD):
            other.load_state_dict(state)
        with pytest.raises(ValueError, match=MISREAD):
            other.load_state(state.get)
    module.load_state_dict({"weight": DATA})  # bare bytes
    assert_product(module(X).to_numpy(), X, MATRIX)


def test_a_graph_layer_takes_another_encoding_only_if_told_to(states):
    for state in states:
        layer = graph_linear("q4_0")
        with pytest.raises(ValueError, match=MISREAD):
            layer.load_state_dict(state)
        assert layer.weight.shape == [2, 256]
        layer.load_state_dict(state, override_quantization_encoding=True)
        graph = Graph("g", layer, [ROW])
        [y] = InferenceSession().load(graph, weights_registry=layer.state_dict())(X)
        assert_product(y.to_numpy(), X, MATRIX)


def test_a_registry_is_checked_against_weights_and_ops(states):
    def in_a_subgraph(x):
        layer = graph_linear("q4_0")
        layer.load_state_dict({"weight": DATA})
        return ops.call(layer.build_subgraph("layer", [ROW]), x)[0]

    for body in (
        lambda x: Weight("weight", "uint8", [2, 144], CPU, "q4_0")[0],
        lambda x: F.qmatmul("q4_0", None, x, Weight("weight", "uint8", [2, 144], CPU)),
        lambda x: F.dequantize("q4_0", Weight("weight", "uint8", [2, 144], CPU)),
        in_a_subgraph,
    ):
        graph = Graph("g", body, [ROW])
        for state in states:
            with pytest.raises(ValueError, match=MISREAD):
                InferenceSession().load(graph, weights_registry=state)


def test_a_cast_that_overflows_names_the_tensor(tmp_path):
    large, masked = np.full(32, 70000, np.float32), np.float32([-np.inf, 65504] * 16)
    block = np.concatenate([np.float16([1000]).view(np.uint8), np.full(32, 70, np.uint8)])
    tensors = {"a.weight": large, "b.weight": ("Q8_0", block), "c.weight": masked}
    weights = load_weights(write_gguf(tmp_path / "x.gguf", tensors))
    with default_dtype(DType.float16):
        norm = nn.RMSNorm(32)
    graph = Graph("g", lambda: Weight("weight", "float16", [32], CPU) + 1)
    for load in (
        lambda: norm.load_state_dict(weights.a),
        lambda: norm.load_state_dict(weights.b),
        lambda: weights.a.weight.data().astype(DType.float16),
        lambda: InferenceSession().load(graph, weights_registry=weights.a),
    ):
        with pytest.raises(ValueError, match="weight' holds 70000, which is infinite in float16"):
            load()
    norm.load_state_dict(weights.c)
    np.testing.assert_array_equal(norm.weight, masked)
    with pytest.raises(ValueError, match="'weight' is too large for Q4_0"):
        nn.quantize(nn.Linear(32, 1, bias=False), "q4_0").load_state_dict(
            {"weight": large[None] * 9}
        )
