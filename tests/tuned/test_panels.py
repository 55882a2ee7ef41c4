"""Products with quantized matrices, which XLA expands by panels."""

import jax
import numpy as np

import maxjax
from maxjax import Tensor, TensorType
from maxjax.ops.quantized import qmatmul
from tests.quantized import assert_product, blocks, normal

OUTPUTS, INPUTS = 603, 2048  # three panels, of which the last overlaps


def test_padded_rows_gradients_and_saving(tmp_path, monkeypatch):
    monkeypatch.setenv("MAXJAX_KERNELS", "off")
    data, matrix = blocks("Q4_0", OUTPUTS, INPUTS)
    weight, rows = Tensor(data), TensorType("float32", ["n", INPUTS])
    compiled = maxjax.compile(lambda x: qmatmul("q4_0", None, x, weight), rows)
    for x in (normal(2, INPUTS), normal(5, INPUTS)):
        assert_product(compiled(x).to_numpy(), x, matrix)
        gradient = jax.jit(jax.grad(lambda x: compiled(x).sum()))(x)
        assert_product(gradient, np.ones((len(x), OUTPUTS)), matrix.T)
    compiled.save(tmp_path / "model")
    assert_product(maxjax.InferenceSession().load(tmp_path / "model")(x)[0], x, matrix)


def test_a_matrix_that_is_no_weight_is_expanded_by_panels(both):
    data, matrix = blocks("Q4_K", OUTPUTS, INPUTS)
    x = normal(3, INPUTS)
    for got in both(lambda x, w: qmatmul("q4_k", None, x, w), x, data):
        assert_product(got, x, matrix)


def test_a_gradient_keeps_no_expanded_matrix():
    data, matrix = blocks("Q4_0", 4096, INPUTS)
    x = normal(2, INPUTS)
    gradient = jax.grad(lambda x, w: (qmatmul("q4_0", None, x, w) ** 2).sum() / 2)
    compiled = jax.jit(gradient).lower(x, data).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < matrix.nbytes / 2
    want = x.astype(float) @ matrix.T @ matrix
    np.testing.assert_allclose(compiled(x, data), want, rtol=0, atol=1e-5 * np.abs(want).max())
