import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import DType, TensorType, nn
from maxjax import functional as F
from maxjax.graph.weights import load_weights
from maxjax.nn.quantization import quantize
from maxjax.tensor import default_dtype
from tests.quantized import assert_product, blocks, normal, rounded, write_gguf

pytestmark = pytest.mark.bulk

IDS = np.array([4, 0, 4])


class Tied(nn.Module):
    def __init__(self):
        self.embed, self.head = nn.Embedding(5, dim=256), nn.Linear(256, 5, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.embed(ids))


def test_a_file_gives_layers_its_encodings(tmp_path):
    with F.lazy():
        model = Tied()
    for encoding in ("Q4_K", "Q4_0"):  # which have as many bytes
        data, table = blocks(encoding, 5, 256)
        path = write_gguf(tmp_path / f"{encoding}.gguf", {"embed.weight": (encoding, data)})
        model.load_state_dict(load_weights(path))
        assert model.head.weight is model.embed.weight
        assert (model.head.weight.dtype, model.head.in_dim, model.embed.dim) == (
            DType.uint8,
            256,
            256,
        )
        compiled = model.compile(TensorType("int64", ["n"]))
        for run in (model, compiled, pickle.loads(pickle.dumps(model))):
            assert_product(run(IDS).to_numpy(), table[IDS], table)
    with pytest.raises(IndexError):
        model(np.array([5]))


def test_other_parameters_get_floats(tmp_path):
    data, values = blocks("Q8_0", 32)
    norm = nn.RMSNorm(32)
    norm.load_state_dict(load_weights(write_gguf(tmp_path / "x.gguf", {"weight": ("Q8_0", data)})))
    np.testing.assert_array_equal(norm.weight, values)


def test_a_failed_load_changes_nothing(tmp_path):
    layer = nn.Linear(64, 3)
    before = layer.weight
    tensors = {"weight": ("Q4_0", blocks("Q4_0", 3, 64)[0]), "bias": normal(4)}
    with pytest.raises(ValueError, match="'bias'"):
        layer.load_state_dict(load_weights(write_gguf(tmp_path / "x.gguf", tensors)))
    assert layer.weight is before and layer.quantization_encoding is None


def test_quantize_keeps_ties_dtypes_and_what_it_cannot_convert():
    with default_dtype(DType.bfloat16):
        model = nn.ModuleList([Tied(), nn.Linear(5, 2), nn.Linear(32, 2)])
    table = rounded(model[0].embed.weight.to_numpy().astype(np.float32), "Q8_0")
    quantize(model, "q8_0", where=lambda name: name != "2.weight")
    assert model[0].head.weight is model[0].embed.weight
    assert [layer.quantization_encoding for layer in model[1:]] == [None, None]
    rows = model[0].embed(IDS).to_numpy()
    np.testing.assert_array_equal(rows, table[IDS].astype(jnp.bfloat16), strict=True)


def test_floats_are_quantized_as_they_are_loaded():
    with F.lazy():
        model = Tied()
    assert not quantize(model, "q4_0").embed.weight.real
    model.load_state_dict({"head.weight": normal(5, 256)})
    table = rounded(normal(5, 256), "Q4_0")
    assert_product(model(IDS).to_numpy(), table[IDS], table)
    twin = quantize(Tied(), "q4_0")
    twin.load_state_dict(dict(model.parameters))
    assert_product(twin(IDS).to_numpy(), table[IDS], table)


def test_gradients_pass_through_a_quantized_base():
    base = nn.Linear(64, 3)
    matrix = rounded(base.weight.to_numpy(), "Q4_0")
    gradient = jax.jit(jax.grad(lambda x, base: base(x).sum()))(
        normal(2, 64), quantize(base, "q4_0")
    )
    assert_product(gradient, np.ones((2, 3)), matrix.T)
