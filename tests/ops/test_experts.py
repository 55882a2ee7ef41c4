"""`grouped_matmul` against NumPy: eagerly, and in padded models with and without kernels."""

import gguf
import jax.numpy as jnp
import numpy as np
import pytest

import maxjax
from maxjax import Tensor, TensorType
from maxjax import functional as F

pytestmark = pytest.mark.bulk

RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(size=(5, 21, 64)).astype("f4")
WEIGHTS[3] = np.nan  # no row chooses it


def stored_as(kind):
    """Returns the weights as a model holds them, their encoding, and what they stand for."""
    if kind not in ("q4_0", "q8_0"):
        return WEIGHTS.astype(kind), None, WEIGHTS.astype(kind).astype("f8")
    encoding = gguf.GGMLQuantizationType[kind.upper()]
    blocks = gguf.quantize(np.nan_to_num(WEIGHTS), encoding)
    return blocks, kind, gguf.dequantize(blocks, encoding).astype("f8")


@pytest.mark.parametrize(
    "mode", ["kernels", "no kernels", pytest.param("eager", marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize(
    "kind",
    [
        "q4_0",
        "f4",
        *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("q8_0", "f2", jnp.bfloat16)),
    ],
)
def test_each_row_meets_its_own_matrix(monkeypatch, mode, kind):
    stored, encoding, meant = stored_as(kind)
    weights = Tensor(stored)

    def forward(x, experts):
        return F.grouped_matmul(x[:, None], weights, experts, encoding=encoding)

    if mode == "no kernels":
        monkeypatch.setenv("MAXJAX_KERNELS", "off")
    if mode != "eager":
        types = TensorType("float32", ["n", 64]), TensorType("int64", ["n", 2])
        forward = maxjax.compile(forward, *types, buckets={"n": 50})
    for count in (1, 37):
        x, experts = RNG.normal(size=(count, 64)).astype("f4"), RNG.choice([0, 2, -1], (count, 2))
        want = np.einsum("ti,tkoi->tko", x, meant[experts])
        np.testing.assert_allclose(forward(Tensor(x), experts), want, atol=1e-4 * abs(want).max())
    with pytest.raises(IndexError, match="experts holds 5"):
        forward(Tensor(x), np.full_like(experts, 5))


def test_a_stack_that_has_its_inputs_first():
    weights, x = Tensor(WEIGHTS.swapaxes(1, 2)), WEIGHTS[0, :2]
    model = maxjax.compile(
        lambda x: F.grouped_matmul(x, weights.transpose(1, 2), np.array([4, 1])),
        TensorType("float32", x.shape),
    )
    np.testing.assert_allclose(model(x), np.einsum("ti,toi->to", x, WEIGHTS[[4, 1]]), atol=1e-4)
    assert "none suits" not in model.explain()


@pytest.mark.parametrize(
    ("x", "weights", "experts", "message"),
    [
        (WEIGHTS[0], WEIGHTS[0], 0, "weights must have rank 3"),
        (WEIGHTS[0, :, :3], WEIGHTS, 0, r"must be \[1 or more, out, 3\]"),
        (WEIGHTS[0], WEIGHTS, np.zeros(2, int), "do not broadcast"),
        (WEIGHTS[0], WEIGHTS, np.zeros(21), "experts must hold integers"),
        (WEIGHTS[0], np.zeros((1, 1, 64), "u1"), 0, "weights must hold real floats"),
    ],
)
def test_mistakes(x, weights, experts, message):
    with pytest.raises(ValueError, match=message):
        F.grouped_matmul(x, weights, experts)
