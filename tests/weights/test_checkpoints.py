import json
import re

import gguf
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from maxjax import DType, Graph, InferenceSession, TensorType, nn
from maxjax.driver import CPU, Buffer
from maxjax.graph import Weight, buffer_utils
from maxjax.graph.quantization import QuantizationEncoding
from maxjax.graph.weights import GGUFWeights, WeightData, Weights, load_weights
from maxjax.ops.quantized import qmatmul
from tests.quantized import assert_product, blocks, normal, write_gguf

pytestmark = pytest.mark.bulk

WEIGHT, BIAS = normal(3, 4).astype(jnp.bfloat16), normal(3)
SHARDS = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    save_file({"layers.0.weight": WEIGHT}, tmp_path / SHARDS[0])
    save_file({"layers.0.bias": BIAS}, tmp_path / SHARDS[1], {"format": "pt"})
    index = {"weight_map": dict(zip(["layers.0.weight", "layers.0.bias"], SHARDS, strict=True))}
    (tmp_path / INDEX).write_text(json.dumps(index))
    return tmp_path


def test_every_way_to_name_a_checkpoint(folder):
    for paths in (folder, str(folder / INDEX), [folder / name for name in SHARDS]):
        assert sorted(load_weights(paths)) == ["layers.0.bias", "layers.0.weight"]


def test_cursor(folder):
    weights = load_weights(folder)
    layer = weights.layers[0]
    assert isinstance(weights, Weights) and weights.metadata == {"format": "pt"}
    assert (layer.name, layer.exists(), layer.bias.exists()) == ("layers.0", False, True)
    assert list(layer) == ["weight", "bias"]
    assert [(name, x.name) for name, x in layer.bias.items()] == [("layers.0.bias",) * 2]
    assert repr(layer.weight.data()) == "WeightData(DType.bfloat16, [Dim(3), Dim(4)])"
    np.testing.assert_array_equal(Buffer.from_dlpack(layer.weight.data()).to_numpy(), WEIGHT)
    np.testing.assert_array_equal(np.from_dlpack(layer.bias.data()), BIAS)
    assert layer.weight.allocate_as_bytes().shape == [3, 8]
    assert layer.bias.allocate(DType.float32, [3]).name == "layers.0.bias"
    assert list(weights.allocated_weights) == ["layers.0.weight", "layers.0.bias"]
    with pytest.raises(KeyError, match=r"Did you mean 'layers.0.bias'"):
        layer.bais.data()
    for wrong in ({"dtype": DType.int8}, {"shape": [4]}, {"quantization_encoding": "q4_0"}):
        with pytest.raises(ValueError, match=r"'layers.0.bias'"):
            layer.bias.allocate(**wrong)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "int64", "bool", "float16"])
def test_dtypes_scalars_and_empty_tensors(tmp_path, dtype):
    tensors = {"a": np.ones(()), "b": np.ones((0, 2)), "c": np.arange(3)}
    tensors = {name: x.astype(dtype) for name, x in tensors.items()}
    save_file(tensors, tmp_path / "x.safetensors")
    for name, weight in load_weights(tmp_path).items():
        np.testing.assert_array_equal(weight.data(), tensors[name], strict=True)


def test_floats_are_converted_as_they_are_loaded(folder):
    weights, x = load_weights(folder).layers[0], normal(2, 4)
    want = x @ WEIGHT.astype(np.float32).T + BIAS
    layer, rows = nn.Linear(4, 3), TensorType("float32", [2, 4])
    np.testing.assert_allclose(layer.compile(rows, weights=weights)(x), want, atol=1e-6)
    layer.load_state_dict(weights)
    np.testing.assert_allclose(layer(x), want, atol=1e-6)
    graph = Graph("twice", lambda: Weight("weight", "float32", [3, 4], CPU()) * 2)
    [twice] = InferenceSession().load(graph, weights_registry=weights)()
    np.testing.assert_array_equal(twice, WEIGHT.astype(np.float32) * 2)
    with pytest.raises(ValueError, match="is bfloat16"):  # as in MAX, data is not converted
        layer.load_state_dict({name: weights[name].data() for name in weights})


def test_gguf(tmp_path):
    (data, matrix), (other, expanded) = blocks("Q6_K", 3, 256), blocks("Q2_K", 2, 256)
    tensors = {"w": ("Q6_K", data), "o": ("Q2_K", other), "h": ("BF16", WEIGHT.view(np.uint8))}
    path = write_gguf(tmp_path / "x.gguf", tensors)
    weights = GGUFWeights(gguf.GGUFReader(path))
    assert weights.metadata == {
        "general.architecture": "llama",
        "llama.block_count": 2,
        "tokenizer.ggml.tokens": ["a", "é"],
        "tokenizer.ggml.scores": [0.5, 2.0],
    }
    np.testing.assert_array_equal(weights.h, WEIGHT, strict=True)
    np.testing.assert_array_equal(weights.w.data().astype(DType.float32), matrix)
    with pytest.warns(UserWarning, match="Q2_K tensors of .*x.gguf"):
        np.testing.assert_array_equal(weights.o.data(), expanded)
    weight, x = weights.w.allocate(shape=[3, 256]), normal(2, 256)
    assert (weight.shape, weight.quantization_encoding) == ([3, 210], QuantizationEncoding.Q6_K)
    graph = Graph(
        "product", lambda x: qmatmul("q6_k", None, x, weight), [TensorType("f4", x.shape)]
    )
    for registry in (weights, weights.allocated_weights, {"w": weights.w.data()}):
        assert_product(InferenceSession().load(graph, weights_registry=registry)(x)[0], x, matrix)


@pytest.mark.parametrize("name", [SHARDS[0], "x.gguf"])
def test_damaged_files(folder, name):
    write_gguf(folder / "x.gguf", {"w": normal(8, 8)})
    whole = (path := folder / name).read_bytes()
    contents = {whole[:size]: "is truncated" for size in (0, 5, 30, len(whole) - 1)}
    contents[b"version https://git-lfs.github.com/spec/v1\n"] = "is a Git LFS pointer"
    contents[b"<!DOCTYPE html><html>"] = "is not a"
    for content, cause in contents.items():
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"{re.escape(name)} {cause}"):
            load_weights(path)


def test_missing_and_foreign_files(folder):
    for removed, match in [
        (SHARDS[1], "00002-of-00002.safetensors is missing, and"),
        (INDEX, r"00002-of-00002.safetensors is missing\."),
        (SHARDS[0], "holds no .safetensors"),
    ]:
        (folder / removed).unlink()
        with pytest.raises(ValueError, match=match):
            load_weights(folder)
    (folder / "pytorch_model.bin").touch()
    with pytest.raises(ValueError, match=r"pytorch_model.bin is named as a PyTorch pickle"):
        load_weights(folder)
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        load_weights(folder / "absent")


def test_casts_of_buffers():
    buffer = WeightData.from_numpy(BIAS, "bias").to_buffer()
    assert buffer_utils.cast_tensor_to(buffer, DType.float32) is buffer
    assert buffer_utils.cast_tensors_to(None, DType.float16) == []
    cast = buffer_utils.cast_dlpack_to(WEIGHT.view(np.uint16), "bfloat16", "float32", CPU())
    np.testing.assert_array_equal(cast.to_numpy(), WEIGHT.astype(np.float32), strict=True)
