"""The tuned attention agrees with the plain one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import functional as F

BATCH, LENGTH, KEYS, HEADS = 2, 251, 263, 4
rng = np.random.default_rng(0)
PADDING = (np.arange(KEYS) < np.array([[0], [200]]))[:, None, None, :]
SCATTERED = rng.random((BATCH, HEADS, LENGTH, KEYS)) < 0.01
BIAS = np.where(SCATTERED[0, 0], -np.inf, rng.normal(size=(LENGTH, KEYS))).astype(np.float32)


def operands(dtype=np.float32, key_heads=HEADS, value_dim=5):
    shapes = (LENGTH, HEADS, 5), (KEYS, key_heads, 5), (KEYS, key_heads, value_dim)
    return [np.random.default_rng(s).normal(size=(BATCH, *s)).astype(dtype) for s in shapes]


@pytest.mark.parametrize(
    ("mask", "is_causal", "options", "tolerance"),
    [
        (None, False, {"dtype": jnp.bfloat16}, 2**-7),
        (PADDING, False, {"key_heads": 2}, 2e-6),
        (SCATTERED, True, {"value_dim": 3}, 2e-6),
        (BIAS, False, {"dtype": np.float64}, 1e-14),
    ],
)
def test_masks(both, mask, is_causal, options, tolerance):
    def attend(*arrays):
        return F.scaled_dot_product_attention(*arrays, mask=mask, is_causal=is_causal)

    tuned, plain = both(attend, *operands(**options), x64=True)
    assert tuned.dtype == plain.dtype
    np.testing.assert_allclose(tuned.astype(float), plain.astype(float), tolerance, tolerance)


@pytest.mark.parametrize("options", [{"mask": PADDING}, {"is_causal": True}])
def test_a_hidden_key_may_hold_anything(both, options):
    query, key, value = operands()
    key[1, 240], key[1, 241] = np.nan, np.inf
    tuned, plain = both(lambda *x: F.scaled_dot_product_attention(*x, **options), query, key, value)
    assert np.isfinite(tuned[:, :240]).all()
    np.testing.assert_allclose(tuned, plain, atol=2e-6)


def test_transforms(both):
    def transformed(query, key, value):
        def attend(query):
            return F.scaled_dot_product_attention(query, key, value, mask=PADDING)

        gradient = jax.grad(lambda query: attend(query).sum())(query)
        return gradient, jax.jvp(attend, [query], [query])[1], jax.vmap(attend)(query[None])

    for tuned, plain in zip(*both(transformed, *operands()), strict=True):
        np.testing.assert_allclose(tuned, plain, atol=2e-6)


def test_long_sequences_of_several_samples_and_heads(both):
    query, key, value = rng.normal(size=(3, 2, 1200, 3, 2)).astype(np.float32)
    bias = rng.normal(size=(2, 1, 1, 1200)).astype(np.float32)
    tuned, plain = both(lambda *x: F.scaled_dot_product_attention(*x, mask=bias), query, key, value)
    np.testing.assert_allclose(tuned, plain, atol=2e-6)
