"""An element of -inf stands for a path that cannot be taken, and spoils no gradient."""

import jax
import jax.numpy as jnp
import numpy as np

from maxjax import functional as F


def test_logsumexp_of_a_row_of_nothing_else():
    x = np.array([[-np.inf, -np.inf, -np.inf], [0, -np.inf, 0]], np.float32)

    def total(x):
        return F.logsumexp(F.logsumexp(x), axis=0).sum()

    @jax.jit
    def derivatives(x):
        return F.logsumexp(x), jax.grad(total)(x), jax.jacfwd(total)(x), jax.hessian(total)(x)

    value, reverse, forward, second = derivatives(x)
    weights = np.array([0, 0, 0, 0.5, 0, 0.5])
    np.testing.assert_allclose(value, [[-np.inf], [np.log(2)]], rtol=1e-6)
    np.testing.assert_allclose([reverse.ravel(), forward.ravel()], [weights] * 2, rtol=1e-6)
    want = np.diag(weights) - np.outer(weights, weights)
    np.testing.assert_allclose(second.reshape(6, 6), want, rtol=1e-6)


def test_other_ops_on_logarithms():
    cases = [
        (lambda x: F.softmax(x)[1], [0, 0.25, -0.25]),
        (lambda x: F.logsoftmax(x)[1], [0, 0.5, -0.5]),
        (lambda x: F.softplus(x).sum(), [0, 0.5, 0.5]),
        (lambda x: F.log_sigmoid(x).sum(), [1, 0.5, 0.5]),
        (lambda x: F.sigmoid(x).sum(), [0, 0.25, 0.25]),
        (lambda x: F.exp(x).sum(), [0, 1, 1]),
    ]
    slopes = jax.jit(lambda x: [jax.grad(f)(x) for f, _ in cases])(jnp.array([-np.inf, 0, 0]))
    np.testing.assert_allclose(slopes, [want for _, want in cases], rtol=1e-6)
