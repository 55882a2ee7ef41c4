"""A store reads all of its source before it writes, whatever XLA fuses around it."""

import jax
import numpy as np
import pytest

from maxjax import DType, Tensor
from maxjax import functional as F
from tests.support import compile_graph, tensor_type

s_ = np.s_
MOVES = [
    (s_[1:], s_[:-1]),
    (s_[:-1], s_[1:]),
    (s_[:], s_[::-1]),
    (s_[2::2], s_[:-2:2]),
    (s_[:, 1:], s_[:, :-1]),
    (s_[0, :3], s_[:3, 0]),
]
AFTERWARD = [lambda x: F.unsqueeze(x, 0), lambda x: F.reshape(x, [-1]), lambda x: x * 1]


def moved(x):
    results = []
    for number, (destination, source) in enumerate(MOVES):
        for follow in AFTERWARD:
            y = Tensor(x + number)
            y[destination] = y[source]
            results.append(follow(y))
    return results


@pytest.mark.parametrize("compiler", ["jit", "graph"])
@pytest.mark.parametrize("dtype", [DType.float32, DType.bfloat16, DType.int32])
def test_a_store_from_its_own_destination(compiler, dtype):
    x = np.arange(18).reshape(6, 3).astype(dtype.dtype)
    run = jax.jit(moved) if compiler == "jit" else compile_graph(moved, tensor_type(dtype, x.shape))
    results = iter(run(x))
    for number, (destination, source) in enumerate(MOVES):
        want = np.arange(18).reshape(6, 3) + number
        want[destination] = want[source].copy()
        for _ in AFTERWARD:
            assert np.ravel(next(results)).tolist() == want.ravel().tolist()


def test_a_shift_before_a_reshape():
    def shifted(x):
        x = Tensor(x)
        x[1:] = x[:-1]
        return F.unsqueeze(x, 0)

    assert jax.jit(shifted)(np.array([4, 5, 6], np.float32)).tolist() == [[4, 4, 5]]
