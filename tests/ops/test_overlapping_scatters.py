"""A scatter's updates may come from its own input, whatever XLA would like to do in place."""

import jax
import numpy as np
import pytest

from maxjax import functional as F

ROW = np.array([[1]])

# Each combines column 0 with row 1.
SCATTERS = {
    "scatter_nd": (lambda x: F.scatter_nd(x, x[:, 0][None], ROW), lambda _, new: new),
    "scatter_nd_add": (lambda x: F.scatter_nd_add(x, x[:, 0][None], ROW), np.add),
    "scatter_nd_mul": (lambda x: F.scatter_nd_mul(x, x[:, 0][None], ROW), np.multiply),
    "scatter_nd_max": (lambda x: F.scatter_nd_max(x, x[:, 0][None], ROW), np.maximum),
    "scatter_nd_min": (lambda x: F.scatter_nd_min(x, x[:, 0][None], ROW), np.minimum),
    "index_add": (lambda x: F.index_add(x, x[:, 0][None], ROW[0]), np.add),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_a_reshape_follows(name):
    scatter, combine = SCATTERS[name]
    x = np.array([[9, 2, 3], [4, 1, 8], [6, 7, 5]], np.float32)
    want = x.copy()
    want[1] = combine(x[1], x[:, 0])
    assert jax.jit(lambda x: F.unsqueeze(scatter(x), 0))(x).tolist() == [want.tolist()]


def test_a_row_is_added_to_its_own_reverse():
    run = jax.jit(lambda x: F.unsqueeze(F.index_add(x, x[:1, ::-1], [0]), 0))
    assert run(np.array([[1, 2, 4], [0, 0, 0]], np.float32)).tolist() == [[[5, 4, 5], [0, 0, 0]]]


@pytest.mark.parametrize("size", [3, 300])
def test_a_donated_input_is_scattered_into_itself(size):
    x = np.arange(size * size, dtype=np.float32).reshape(size, size)
    columns = np.broadcast_to(np.arange(size), x.shape)
    cases = [
        (lambda x: F.scatter(x, x.T, columns), x.T),
        (lambda x: F.scatter_add(x, x, columns[:, ::-1]), x + x[:, ::-1]),
        (lambda x: F.masked_scatter(x, x >= 1, x, None), np.maximum(x - 1, 0)),
        (lambda x: F.set_diagonal(x, x[0]), np.where(np.eye(size), x[0], x)),
    ]
    for scatter, want in cases:
        run = jax.jit(lambda x, scatter=scatter: F.unsqueeze(scatter(x), 0), donate_argnums=0)
        np.testing.assert_array_equal(run(jax.numpy.array(x)), want[None])
