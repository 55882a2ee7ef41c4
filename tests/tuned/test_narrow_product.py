"""Products with quantized and bfloat16 weights, repacked at load or expanded by panels."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import maxjax
from maxjax import Tensor, TensorType, nn
from maxjax.nn.quantization import quantize
from maxjax.ops.quantized import qmatmul
from tests.quantized import ENCODINGS, assert_product, blocks, normal

OUTPUTS, INPUTS = 603, 2048  # three panels, of which the last overlaps


def held(compiled):
    return [x for x in compiled.model._plan.constants if x is not None]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_repacked_weights(encoding):
    data, matrix = blocks(encoding, OUTPUTS, INPUTS)
    weight, inputs = Tensor(data), [normal(1, 1, INPUTS), normal(9, INPUTS)]
    compiled = maxjax.compile(
        lambda *xs: [qmatmul(encoding, None, x, weight) for x in xs],
        *(TensorType(x.dtype, x.shape) for x in inputs),
    )
    assert [x.dtype for x in held(compiled)].count(np.int32) == 1
    assert sum(x.nbytes for x in held(compiled)) <= 1.5 * data.nbytes
    for got, x in zip(compiled(*inputs), inputs, strict=True):
        assert_product(got.to_numpy(), x, matrix)


def test_models_share_repacked_weights_and_free_them():
    data, matrix = blocks("Q4_0", OUTPUTS, INPUTS)
    layer = quantize(nn.Linear(32, 1, bias=False), "q4_0")
    layer.weight = Tensor(data)
    one, many = (layer.compile(TensorType("float32", [n, INPUTS])) for n in (1, "n"))
    assert list(map(id, held(one))) == list(map(id, held(many)))
    layer.weight[...] = 0
    zeroed = layer.compile(TensorType("float32", [1, INPUTS]))
    assert not zeroed(normal(1, INPUTS)).to_numpy().any()
    assert_product(one(normal(1, INPUTS)).to_numpy(), normal(1, INPUTS), matrix)
    parts = list(map(weakref.ref, held(one) + held(zeroed)))
    del one, many, zeroed
    gc.collect()
    assert [part() for part in parts] == [None] * 4


def test_padded_rows_gradients_and_saving(tmp_path):
    data, matrix = blocks("Q4_0", OUTPUTS, INPUTS)
    weight, rows = Tensor(data), TensorType("float32", ["n", INPUTS])
    compiled = maxjax.compile(lambda x: qmatmul("q4_0", None, x, weight), rows)
    for x in (normal(2, INPUTS), normal(5, INPUTS)):
        assert_product(compiled(x).to_numpy(), x, matrix)
        gradient = jax.jit(jax.grad(lambda x: compiled(x).sum()))(x)
        assert_product(gradient, np.ones((len(x), OUTPUTS)), matrix.T)
    compiled.save(tmp_path / "model")
    assert_product(maxjax.InferenceSession().load(tmp_path / "model")(x)[0], x, matrix)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_bfloat16_weights(dtype):
    matrix = normal(OUTPUTS, INPUTS).astype(jnp.bfloat16)
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = Tensor(matrix)
    compiled = layer.compile(TensorType(dtype, ["n", INPUTS]))
    assert [(x.dtype, x.nbytes) for x in held(compiled)] == [(np.int32, matrix.nbytes)]
    for x in (normal(1, INPUTS).astype(dtype), normal(7, INPUTS).astype(dtype)):
        got = compiled(x).to_numpy()
        assert got.dtype == dtype
        want = x.astype(float) @ matrix.astype(float).T
        rounding = 0 if dtype == "float32" else 2**-8
        np.testing.assert_allclose(got.astype(float), want, rtol=rounding, atol=2e-4)


@pytest.mark.parametrize(("encoding", "rows"), [("Q4_0", 1), ("Q6_K", 2), ("Q8_0", 9)])
def test_a_repacked_matrix_is_never_expanded(encoding, rows):
    data, matrix = blocks(encoding, 2048, INPUTS)
    weight, x = Tensor(data), normal(rows, INPUTS)
    compiled = maxjax.compile(
        lambda x: qmatmul(encoding, None, x, weight), TensorType("f4", x.shape)
    )
    [stage] = compiled.model._plan.stages
    program = jax.jit(stage.function({})).lower(*stage.argument_types({})).compile()
    assert program.memory_analysis().temp_size_in_bytes < matrix.nbytes / 4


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
