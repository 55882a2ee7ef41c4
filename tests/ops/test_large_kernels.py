"""Pools and reductions are right at the sizes where XLA hands them to another kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from maxjax import functional as F

DTYPES = [np.float32, jnp.bfloat16, np.int32]


def negative_integers(*shape):
    """Their sums are exact in float32, and a maximum that starts from 0 shows."""
    return np.random.default_rng(0).integers(-100, 0, shape).astype(np.float64)


@pytest.mark.parametrize("dtype", DTYPES)
def test_reductions(dtype):
    x = negative_integers(67, 4099)
    if dtype is not np.int32:
        x[0], x[1, -1], x[2, 5:7] = -np.inf, np.inf, (np.inf, -np.inf)
    cases = [(name, axis) for name in ("sum", "max", "min", "argmax", "argmin") for axis in (0, 1)]
    run = jax.jit(lambda x: [getattr(F, name)(x, axis=axis) for name, axis in cases])
    for (name, axis), got in zip(cases, run(x.astype(dtype)), strict=True):
        with np.errstate(invalid="ignore"):
            want = getattr(np, name)(x, axis, keepdims=True).astype(got.dtype)
        np.testing.assert_array_equal(np.float64(got), np.float64(want), f"{name} over {axis}")


@pytest.mark.parametrize("dtype", DTYPES)
def test_padded_pools(dtype):
    x = negative_integers(2, 64, 64, 8)
    if dtype is not np.int32:
        x[0, :20, :20] = -np.inf
    # Each area is a power of 2, so the means are exact too.
    windows = [(8, 4, 1, 3), (8, 3, 2, 2), (32, 7, 1, 5)]
    pools = {F.max_pool2d: (np.max, -np.inf), F.avg_pool2d: (np.mean, 0)}
    cases = [(pool, window) for pool in pools for window in windows]
    results = jax.jit(lambda x: [pool(x, *window) for pool, window in cases])(x.astype(dtype))
    for (pool, (size, step, gap, margin)), got in zip(cases, results, strict=True):
        reduce, border = pools[pool]
        padded = np.pad(x, [(0,), (margin,), (margin,), (0,)], constant_values=border)
        spans = sliding_window_view(padded, [gap * (size - 1) + 1] * 2, (1, 2))
        want = reduce(spans[:, ::step, ::step, :, ::gap, ::gap], (-2, -1)).astype(dtype)
        np.testing.assert_array_equal(np.float64(got), np.float64(want), f"{pool.__name__} {size}")
