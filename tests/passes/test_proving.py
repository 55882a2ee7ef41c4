"""Indices that cannot be out of range are not checked, and all others are."""

import numpy as np
import pytest

from maxjax import DType, Graph
from maxjax import functional as F
from maxjax._graph.graph import frozen
from maxjax._passes.proving import prove_indices
from tests.support import assert_same, compile_graph, tensor_type

pytestmark = pytest.mark.bulk

X = tensor_type(DType.float32, [3, "n"])


def count(size, start=0):
    return F.arange(start, size, dtype=DType.int64)


@pytest.mark.parametrize(
    ("forward", "is_checked"),
    [
        (lambda x: F.take_along_axis(x, F.argsort(x)), False),
        (lambda x: F.take_along_axis(x, F.top_k(x, 2)[1]), False),
        (lambda x: F.gather(x, F.argmin(x).reshape([3]), axis=1), False),
        (lambda x: F.gather(x, count(x.shape[1]), axis=1), False),
        (lambda x: F.gather(x, count(2), axis=0), False),
        (lambda x: F.gather(x, [2, -3], axis=0), False),
        (lambda x: F.gather(x, [3], axis=0), True),
        (lambda x: F.gather(x, [-4], axis=0), True),
        (lambda x: F.gather(x, [0], axis=1), True),
        (lambda x: F.gather(x, count(4), axis=0), True),
        (lambda x: F.gather(x, count(4, start=1), axis=0), True),
        (lambda x: F.gather(x, F.argmax(x), axis=0), True),
        (lambda x: F.gather(x, F.argmax(x) + 1, axis=1), True),
        (lambda x: F.gather(x, F.argmax(x, axis=None), axis=1), True),
        (lambda x: F.take_along_axis(x, F.top_k(x.cast(DType.int64), 2)[0]), True),
    ],
)
def test_only_indices_with_a_known_bound_lose_their_check(forward, is_checked):
    program = frozen(Graph("g", forward, [X])).program
    assert (prove_indices(program) == program) == is_checked


def test_an_unchecked_op_gives_the_same_result_when_padded():
    model = compile_graph(lambda x: F.take_along_axis(x, F.argsort(x)), X)
    for size in (4, 5, 6):
        x = np.random.default_rng(size).standard_normal((3, size), np.float32)
        assert_same(model(x)[0], np.sort(x))
