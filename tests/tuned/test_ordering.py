"""The tuned `top_k`, `argsort` and `argmax` give exactly the plain indices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import functional as F

SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]


def awkward(shape, dtype):
    """Has many ties. Rows differ: all special values, none, a single value, extremes at the end."""
    rng = np.random.default_rng(0)
    if jnp.issubdtype(dtype, jnp.floating):
        x, extremes = rng.normal(size=shape).round(1).astype(dtype), SPECIAL
    elif dtype == np.bool_:
        return rng.random(shape) < 0.01
    else:
        extremes = [np.iinfo(dtype).min, np.iinfo(dtype).max]
        x = rng.integers(*extremes, shape, dtype)
    rows = x.reshape(-1, shape[-1])
    rows[0, rng.integers(0, shape[-1], 12)] = np.resize(np.array(extremes, dtype), 12)
    if len(rows) > 4:
        rows[2] = np.resize(np.array(extremes[-2:], dtype), shape[-1])
        rows[3, -len(extremes) :] = np.array(extremes, dtype)
        rows[4] = extremes[0]
    return x


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.uint8, np.int64])
def test_top_k(both, dtype):
    x = awkward((2, 33, 1013), dtype)
    tuned, plain = both(lambda x: (F.top_k(x, 7)[1], F.bottom_k(x, 5)[1]), x, x64=True)
    np.testing.assert_equal(tuned, plain)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.bool_])
def test_argsort(both, dtype):
    x = awkward((7, 301), dtype)
    tuned, plain = both(lambda x: (F.argsort(x), F.argsort(x.T, False, axis=0)), x, x64=True)
    np.testing.assert_equal(tuned, plain)


@pytest.mark.parametrize("dtype", [np.float32, np.uint32, np.int8])
def test_argmax(both, dtype):
    x = awkward((2, 9, 1013), dtype)
    tuned, plain = both(lambda x: (F.argmax(x), F.argmin(x), F.argmax(x, None)), x, x64=True)
    np.testing.assert_equal(tuned, plain)


@pytest.mark.parametrize("length", [2**13 + 1, 2**18 + 1])
def test_argsort_with_wider_digits(length):
    x = np.random.default_rng(0).normal(size=length).astype(np.float32)
    np.testing.assert_array_equal(F.argsort(jnp.asarray(x)), np.argsort(x, kind="stable"))


def test_subnormal_numbers_rank_as_in_the_plain_definitions(both):
    x = np.resize(np.array([0, 1e-40, -1e-40, 2e-40], np.float32), (128, 512))
    tuned, plain = both(lambda x: (F.top_k(x, 4)[1], F.argsort(x), F.argmax(x)), x)
    np.testing.assert_equal(tuned, plain)


def test_vmap(both):
    call = jax.vmap(lambda x: (F.top_k(x, 3)[1], F.argsort(x), F.argmax(x)), in_axes=1)
    tuned, plain = both(call, awkward((129, 2, 512), np.float32))
    np.testing.assert_equal(tuned, plain)


def test_gradients_reach_the_chosen_elements(both):
    def total(x):
        indices = jnp.concatenate([F.argsort(x)[:, :3], F.argmax(x)], 1)
        return F.top_k(x, 3)[0].sum() + jnp.take_along_axis(x, indices, 1).sum()

    x = np.random.default_rng(0).normal(size=(128, 512)).astype(np.float32)
    tuned, plain = both(lambda x: (jax.grad(total)(x), jax.jvp(total, [x], [x])[1]), x)
    np.testing.assert_array_equal(tuned[0], plain[0])
    np.testing.assert_allclose(tuned[1], plain[1], rtol=1e-5)


def test_nan_wins_a_large_max_or_min():
    x = awkward((8, 4096), np.float32)
    for axis in (0, 1):
        np.testing.assert_array_equal(F.max(jnp.asarray(x), axis=axis), x.max(axis, keepdims=True))
        np.testing.assert_array_equal(F.min(jnp.asarray(x), axis=axis), x.min(axis, keepdims=True))
