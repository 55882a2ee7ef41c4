"""The tuned `gather` picks what NumPy does."""

import jax
import numpy as np
import pytest

from maxjax import functional as F


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [((129, 7), 1, np.float32), ((3, 7, 43), 1, np.int8), ((3, 43, 7), -1, np.bool_)],
)
def test_gather(both, shape, axis, dtype):
    rng = np.random.default_rng(0)
    x, indices = rng.integers(-3, 3, shape).astype(dtype), rng.integers(-7, 7, (3, 343))
    for got in both(lambda x, indices: F.gather(x, indices, axis), x, indices):
        np.testing.assert_array_equal(got, x.take(indices, axis), strict=True)


def test_bad_indices_and_transforms(both):
    x, indices = np.arange(903, dtype=np.float32).reshape(129, 7), np.arange(1029) % 17 - 8

    def transformed(x, indices):
        picked = jax.vmap(lambda indices: F.gather(x, indices, 1))(indices[None])[0]
        return picked, jax.grad(lambda x: F.gather(x, indices, 1).sum())(x)

    is_good = (indices >= -7) & (indices < 7)
    counts = np.bincount(indices[is_good] % 7).astype(np.float32)
    for picked, gradient in both(transformed, x, indices):
        np.testing.assert_array_equal(picked, np.where(is_good, x[:, indices % 7], np.nan))
        np.testing.assert_array_equal(gradient, np.tile(counts, (129, 1)))
