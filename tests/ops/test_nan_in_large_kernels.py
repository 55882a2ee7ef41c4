"""NaN reaches the result at the sizes where XLA hands a reduction to another kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from maxjax import functional as F


def with_nan(shape, *places):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    for place in places:
        x[place] = np.nan
    return x


def test_max_pool():
    x = with_nan((1, 64, 64, 8), (0, 0, 1), (0, 9, 9, 3))
    x[0, 40, 40:42] = [[np.inf], [-np.inf]]
    windows = [(2, 2), (8, 8), (8, 4), (16, 16), (64, 1)]
    pooled = jax.jit(lambda x: [F.max_pool2d(x, *window) for window in windows])(x)
    for (size, step), got in zip(windows, pooled, strict=True):
        want = sliding_window_view(x, (size, size), (1, 2))[:, ::step, ::step].max((-2, -1))
        np.testing.assert_array_equal(got, want, f"windows of {size}, {step} apart")


@pytest.mark.parametrize("axis", [0, 1])
def test_reductions(axis):
    x = with_nan((64, 1024), (0, 17), (3, 1), (40, -1))

    @jax.jit
    def reduced(x):
        lines = jnp.moveaxis(x, axis, 0)
        ids = jnp.zeros(len(lines), int)
        return {
            "max": F.max(x, axis=axis),
            "min": F.min(x, axis=axis),
            "logsumexp": F.logsumexp(x, axis),
            "vector_norm": F.vector_norm(x, axis, ord=np.inf),
            "softmax": jnp.take(F.softmax(x, axis), 5, axis),
            "argmax": F.take_along_axis(x, F.argmax(x, axis), axis),
            "argmin": F.take_along_axis(x, F.argmin(x, axis), axis),
            "top_k": F.top_k(x, 1, axis)[0],
            "segment_max": F.segment_max(lines, ids, 1),
            "segment_min": F.segment_min(lines, ids, 1),
        }

    for name, got in reduced(x).items():
        np.testing.assert_array_equal(np.isnan(got).ravel(), np.isnan(x).any(axis), name)


def test_extremes_that_feed_a_sum():
    x, y = with_nan((64, 1024), (3, 0)), with_nan((64, 1024))

    @jax.jit
    def totals(x, y):
        extremes = [f(*pair) for f in (F.max, F.min) for pair in [(x, y), (y, x)]]
        extremes += [F.clamp(x, y, y + 1), F.clamp(y, x, y + 1), F.relu(x)]
        extremes.append(F.max_pool2d(x.reshape(64, 2, 512, 1), 2, 2).reshape(64, -1))
        return jnp.concatenate([F.sum(e) for e in extremes], 1)

    np.testing.assert_array_equal(np.isnan(totals(x, y)), np.tile(np.arange(64) == 3, (8, 1)).T)
