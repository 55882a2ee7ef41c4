"""Attention that is written out as `softmax(scores) @ values` becomes one op."""

import numpy as np
import pytest
import scipy.special

from maxjax import DType, Graph
from maxjax import functional as F
from maxjax._passes.pairing import join_pairs
from maxjax.graph.graph import frozen
from tests.support import compile_graph, tensor_type

pytestmark = pytest.mark.bulk

TYPES = tensor_type(DType.float32, [2, "q", "k"]), tensor_type(DType.float32, [2, "k", 3])


def attention(scores, values):
    return F.softmax(scores) @ values


@pytest.mark.parametrize(
    ("forward", "names"),
    [
        (attention, ["softmax_matmul"]),
        (lambda s, v: F.softmax(s, axis=1) @ v, ["softmax", "matmul"]),
        (lambda s, v: F.logsoftmax(s) @ v, ["logsoftmax", "matmul"]),
        (lambda s, v: (w := F.softmax(s), w @ v), ["softmax", "matmul"]),
    ],
)
def test_only_a_softmax_over_the_keys_that_nothing_else_reads_is_joined(forward, names):
    program = join_pairs(frozen(Graph("g", forward, TYPES)).program)
    assert [node.op.name for node in program.nodes] == names


def test_the_result_is_that_of_the_two_ops_at_any_size():
    model, rng = compile_graph(attention, *TYPES), np.random.default_rng(0)
    for queries, keys in [(20, 17), (5, 3), (7, 6), (2, 0)]:
        scores = 100 * rng.standard_normal((2, queries, keys), np.float32)
        values = rng.standard_normal((2, keys, 3), np.float32)
        scores[0, :, :1] = scores[1, 0] = -np.inf
        with np.errstate(invalid="ignore"):
            weights = scipy.special.softmax(scores.astype(np.float64), -1) if keys else scores
        np.testing.assert_allclose(model(scores, values)[0].to_numpy(), weights @ values, atol=1e-5)


def test_huge_values_do_not_overflow():
    values = np.full((2, 64, 3), 3e38, np.float32)
    (result,) = compile_graph(attention, *TYPES)(np.zeros((2, 16, 64), np.float32), values)
    np.testing.assert_allclose(result.to_numpy(), values[:, :16], 1e-6)


@pytest.mark.parametrize("size", [1e-35, 3e38])
def test_softmax_times_values_keeps_their_range(size):
    scores, values = np.zeros((1, 16, 4096), "f4"), np.full((1, 4096, 2), size, "f4")
    scores[:, :8, 0] = 100
    model = compile_graph(
        lambda s, v: F.softmax(s) @ v, *(tensor_type("f4", x.shape) for x in (scores, values))
    )
    np.testing.assert_allclose(model(scores, values)[0], values[:, :16], rtol=1e-4)
