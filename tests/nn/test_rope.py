import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import DType, MaxjaxError, Tensor, nn
from maxjax.nn.rope import rope, yarn
from maxjax.tensor import default_dtype
from tests.support import assert_matches, assert_same, tensor_type

pytestmark = pytest.mark.bulk

THETA = np.array([1, 0.1, 0.01, 0.001])
X = np.random.default_rng(0).normal(size=(2, 3, 2, 8)).astype(np.float32)


def table(frequencies, length):
    turns = np.exp(1j * np.outer(np.arange(length), frequencies))
    return np.stack([turns.real, turns.imag], -1)


WEIGHT = table(THETA, 6).astype(np.float32)


def rotated(x, start, first, second):
    turns = np.exp(1j * np.outer(start + np.arange(x.shape[1]), THETA))[:, None]
    pairs, result = (x[..., first] + 1j * x[..., second]) * turns, np.empty_like(x)
    result[..., first], result[..., second] = pairs.real, pairs.imag
    return result


def test_tables():
    assert_same(rope.theta(8, 1e4), THETA.astype(np.float32))
    assert_same(rope.positional_embedding(8, 1e4, 6), WEIGHT)
    frequencies = np.float32([0.7])
    assert_same(rope.embed(Tensor(frequencies), 50000), table(frequencies, 50000).astype("f4"))


def test_a_bfloat16_table_is_right_at_far_positions():
    with default_dtype(DType.bfloat16):
        assert_same(
            rope.positional_embedding(8, 1e4, 9000), table(THETA, 9000).astype(jnp.bfloat16)
        )


def test_yarn():
    # 2048 positions hold 40 turns at i = 0.91 and 1 turn at i = 2.51, so the ramp is from 0 to 3.
    frequencies = THETA * [1, 3 / 4, 2 / 4, 1 / 4]
    with default_dtype(DType.float64):
        got = yarn.positional_embedding(8, 1e4, 8192, 2048, alpha=40, beta=1)
    assert_same(got, table(frequencies, 8192) * (1 + np.log(4) / 10))


@pytest.mark.parametrize(
    ("layer", "pairs"),
    [
        (nn.RotaryEmbedding, (np.s_[::2], np.s_[1::2])),
        (nn.TransposedRotaryEmbedding, (np.s_[:4], np.s_[4:])),
    ],
)
def test_rotation(layer, pairs):
    layer = layer(Tensor(WEIGHT))
    assert (layer.dim, layer.max_sequence_length) == (8, 6)
    assert_matches(layer, [X, np.array(3)], rotated(X, 3, *pairs))
    assert_same(layer(X), rotated(X, 0, *pairs))
    assert layer(Tensor(X.astype(jnp.bfloat16))).dtype == DType.bfloat16


def test_named_dims_give_the_length_and_the_start():
    class Decode(nn.RotaryEmbedding):
        def forward(self, x, cache):
            return super().forward(x, start_pos=cache.shape[0])

    types = tensor_type(X.dtype, ["b", "n", 2, 8]), tensor_type(X.dtype, ["past"])
    compiled = Decode(WEIGHT).compile(*types)
    assert_same(compiled(X, np.zeros(2, "f4")), rotated(X, 2, np.s_[::2], np.s_[1::2]))
    with pytest.raises(IndexError, match="start_pos 4 are out of range"):
        compiled(X, np.zeros(4, "f4"))


def test_positions_out_of_range_are_nan_under_jit():
    result = jax.jit(nn.RotaryEmbedding(WEIGHT))(X, -1)
    assert np.isnan(result).all(axis=(0, 2, 3)).tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rope.theta(7, 1e4), ValueError, "theta: dim must be even"),
        (lambda: yarn.positional_embedding(8, 1e4, 64, 32, 0.01, 5), ValueError, "empty ramp"),
        (lambda: nn.RotaryEmbedding(WEIGHT[0]), ValueError, "weight must be"),
        (lambda: nn.RotaryEmbedding(WEIGHT)(X[0]), ValueError, r"\[batch, length, heads, 8\]"),
        (lambda: nn.RotaryEmbedding(WEIGHT)(X, -1), IndexError, "start_pos -1"),
        (lambda: nn.RotaryEmbedding(WEIGHT[:2])(X), IndexError, "max_sequence_length is 2"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    assert isinstance(caught.value, MaxjaxError)
