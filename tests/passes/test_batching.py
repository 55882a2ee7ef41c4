"""A large batch runs in parts, but only if its rows never meet."""

import jax
import numpy as np
import pytest
import scipy.special

import maxjax
from maxjax import DType
from maxjax import functional as F
from maxjax._graph.graph import frozen
from maxjax._passes import batching
from maxjax.graph import Graph
from tests.support import compile_graph, tensor_type

pytestmark = pytest.mark.bulk

RNG = np.random.default_rng(0)
TABLE, WEIGHT = RNG.standard_normal((2, 8, 8), np.float32)
X = tensor_type(DType.float32, ["n", 8, 8])


@pytest.fixture(autouse=True)
def _everything_is_large(monkeypatch):
    monkeypatch.setattr(batching, "_FEWEST_ROWS", 2)
    monkeypatch.setattr(batching, "_CACHED_BYTES", 0)


def is_split(forward, size=8):
    program = frozen(Graph("g", forward, [X])).program
    return batching.split_batch(program, {"n": size}, ()) is not program


ROWWISE = {
    "product": lambda x: F.relu(x @ WEIGHT + TABLE),
    "softmax": lambda x: F.softmax(x, axis=1),
    "reduction": lambda x: F.sum(x, axis=(1, 2)),
    "reshape": lambda x: x.reshape([x.shape[0], -1]),
    "slice": lambda x: x[:, ::-1, None, 3],
    "lookup": lambda x: F.gather(TABLE, F.argmax(x), axis=0),
    "norm": lambda x: F.layer_norm(x, TABLE[0], TABLE[1], 1e-5),
}
MIXING = {
    "softmax": lambda x: F.softmax(x, axis=-3),
    "centring": lambda x: x - F.mean(x, axis=0),
    "running sum": lambda x: F.cumsum(x, axis=0),
    "reversal": lambda x: x[::-1],
    "shuffle": lambda x: F.gather(x, F.argmax(x[:, 0], keepdims=False), axis=0),
    "size as a number": lambda x: x / x.shape[0],
    "size as an index": lambda x: x[:, x.shape[0] - 1],
    "rows of a weight": lambda x: x + F.constant(TABLE)[: x.shape[0], None],
    "a weight taken for rows": lambda x: x + F.constant(TABLE).reshape([x.shape[0], 1, 8]),
    "all pairs": lambda x: F.sum(x[:, 0] @ x[:, 0].T),
    "norm of the batch": lambda x: F.layer_norm(x[:, 0, 0], x[:, 0, 1], x[:, 0, 2], 1e-5),
    "diagonal": lambda x: F.tril(x[:, 0]),
    "noise": lambda x: x + F.uniform(x.shape),
    "an output of no batch": lambda x: (x + 1, F.sum(x, axis=0)),
}


@pytest.mark.parametrize("name", ROWWISE)
def test_rows_that_stay_apart_are_split(name):
    assert is_split(ROWWISE[name])


@pytest.mark.parametrize("name", MIXING)
def test_rows_that_meet_are_not(name):
    assert not is_split(MIXING[name])


def test_a_prime_batch_is_not():
    assert not is_split(F.relu, size=7)


@pytest.mark.parametrize("rows", [1, 2, 4])
def test_a_padded_batch_runs_in_parts_that_skip_its_padding(monkeypatch, rows):
    def forward(tokens):
        x = F.gather(TABLE, tokens - 9, axis=0)  # the padding's 0 is out of range
        return F.softmax(x @ WEIGHT, axis=1), F.mean(x.reshape([x.shape[0], -1]), axis=1)

    monkeypatch.setattr(batching, "_rows_of_a_part", lambda *_: rows)
    tokens_type = tensor_type(DType.int64, ["n", "length"])
    model = maxjax.compile(forward, tokens_type, buckets={"n": [8], "length": [4]})
    for shape in [(5, 3), (8, 4), (2, 2), (7, 4)]:
        tokens = RNG.integers(1, 17, shape)
        (weights, mean), x = model(tokens), TABLE[tokens - 9]
        np.testing.assert_allclose(weights, scipy.special.softmax(x @ WEIGHT, 1), 1e-5)
        np.testing.assert_allclose(mean, x.mean((1, 2))[:, None], atol=1e-6)
        tokens[-1, -1] = 20
        with pytest.raises(IndexError, match="holds 11"):
            model(tokens)


def test_parts_give_the_whole_result_and_its_errors_at_any_length(monkeypatch):
    def forward(tokens):
        x = F.gather(TABLE, tokens, axis=0)
        return F.softmax(F.tanh(F.tanh(x @ WEIGHT)), axis=1), F.mean(x, axis=1)

    loops, loop = [], jax.lax.fori_loop
    monkeypatch.setattr(jax.lax, "fori_loop", lambda *args: loops.append(args[1]) or loop(*args))
    model = compile_graph(forward, tensor_type(DType.int64, ["n", "length"]))
    for length in (5, 3, 6):
        tokens = RNG.integers(-8, 8, (6, length))
        weights, mean = model(tokens)
        x = TABLE[tokens]
        expected = scipy.special.softmax(np.tanh(np.tanh(x @ WEIGHT)), 1)
        np.testing.assert_allclose(weights.to_numpy(), expected, 1e-5)
        np.testing.assert_allclose(mean.to_numpy(), x.mean(1, keepdims=True), atol=1e-6)
        tokens[4, -1] = 11
        with pytest.raises(IndexError, match="holds 11"):
            model(tokens)
    assert set(loops) == {3}


def test_the_error_is_that_of_the_first_op_and_not_of_the_first_part():
    indices = tensor_type(DType.int64, ["n"])
    model = compile_graph(
        lambda i, j: F.gather(TABLE, i, axis=0) + F.gather(TABLE[:4], j, axis=0), indices, indices
    )
    with pytest.raises(IndexError, match="holds 99"):
        model(np.array([0, 0, 0, 99]), np.array([55, 0, 0, 0]))
