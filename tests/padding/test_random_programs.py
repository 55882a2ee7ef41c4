"""Seeded chains of ops give NumPy's results at every size, from a few compilations."""

import random

import numpy as np
import pytest
import scipy.special

import maxjax
from maxjax import TensorType
from maxjax import functional as F

pytestmark = pytest.mark.bulk

# Each takes a matrix to a matrix: as maxjax writes it, and as NumPy does. `a` is an axis.
STEPS = [
    (lambda x, a: F.softmax(x, a), lambda x, a: scipy.special.softmax(x, a)),
    (lambda x, a: x - F.mean(x, a), lambda x, a: x - x.mean(a, keepdims=True)),
    (lambda x, a: x - F.max(x, axis=a), lambda x, a: x - x.max(a, keepdims=True)),
    (lambda x, a: F.cumsum(x, a), lambda x, a: x.cumsum(a)),
    (lambda x, a: F.flip(x, a), lambda x, a: np.flip(x, a)),
    (lambda x, a: F.concat([x, F.exp(-x * x)], a), lambda x, a: np.concat([x, np.exp(-x * x)], a)),
    (lambda x, a: F.tanh(x @ x.T / 9), lambda x, a: np.tanh(x @ x.T / 9)),
    (lambda x, a: F.pad(x, [1, 0, 0, 2]), lambda x, a: np.pad(x, [(1, 0), (0, 2)])),
    (lambda x, a: x[1:] + x[-1], lambda x, a: x[1:] + x[-1]),
    (lambda x, a: x.T * 2, lambda x, a: x.T * 2),
]


@pytest.mark.parametrize("seed", range(8))
def test_a_chain_of_ops(seed):
    draw = random.Random(seed)
    chain = [(step, draw.randrange(2)) for step in draw.sample(STEPS, 6)]

    def run(x, side=0):
        for step, axis in chain:
            x = step[side](x, axis)
        return x

    compiled = maxjax.compile(run, TensorType("float64", ["rows", "columns"]))
    for shape in [(5, 9), (6, 16), (8, 11), (7, 13)]:
        x = np.random.default_rng(seed).standard_normal(shape)
        np.testing.assert_allclose(compiled(x).to_numpy(), run(x, 1), rtol=1e-9, atol=1e-12)
    assert compiled.explain().count("Compiled for") == 2
