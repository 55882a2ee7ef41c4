"""Equal values have no spread, however their mean is rounded."""

import jax
import numpy as np
import pytest

from maxjax import functional as F


@pytest.mark.parametrize(("rows", "width"), [(4, 384), (64, 384), (2731, 385)])
def test_norms_give_the_bias(rows, width):
    values = np.random.default_rng(0).normal(size=(rows, 1)) * 1e4
    values[0] = 77.7
    x = np.tile(values, width).astype(np.float32)
    x[-1] = 1e6 + (np.arange(width) == 1) * 8  # nearly equal, and so left alone
    beta = np.arange(width, dtype=np.float32)

    @jax.jit
    def run(x, gamma, beta):
        norms = F.layer_norm(x, gamma, beta, 1e-12), F.group_norm(x, gamma, beta, 1, 1e-12)
        return norms, (F.var(x), F.std(x), F.var(x.T, 0).T)

    norms, spreads = run(x, np.ones_like(beta), beta)
    for got in norms:
        np.testing.assert_array_equal(got[:-1], np.tile(beta, (rows - 1, 1)))
        assert got[-1, 1] > 10
    for got in spreads:
        np.testing.assert_array_equal(np.sign(got).ravel(), np.arange(rows) == rows - 1)


def test_the_gradient_still_subtracts_the_mean():
    x, one = np.full(3, 77.7, np.float32), np.ones(3, np.float32)
    slopes = jax.jit(jax.jacrev(lambda x: F.layer_norm(x, one, one, 0.25)))(x)
    np.testing.assert_allclose(slopes, (np.eye(3) - 1 / 3) / 0.5, rtol=1e-6)
