"""The tuned `cumsum`, `exp2`, `gelu` and `layer_norm` are as accurate as the plain ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from maxjax import Tensor
from maxjax import functional as F


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "x64", "options"),
    [
        ((7, 2501), 1, np.float32, False, {}),
        ((7, 2501), 1, np.float32, True, {"reverse": True}),
        ((65, 301), 0, np.float32, False, {"reverse": True, "exclusive": True}),
        ((3, 1001, 7), 1, jnp.bfloat16, False, {}),
        ((5, 2001, 2), 1, np.float64, True, {"exclusive": True}),
        ((2, 33, 257), 1, np.int8, False, {}),
        ((129, 129), 1, np.bool_, True, {}),
        ((16391,), 0, np.float32, False, {"reverse": True}),
        ((2, 8200), 1, np.uint8, False, {"exclusive": True}),
        ((520, 33), 1, np.float16, True, {}),
    ],
)
def test_cumsum(both, shape, axis, dtype, x64, options):
    x = (normal(*shape) * 9).round().astype(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        x.flat[[40, 50, x.size // 2, -40]] = np.inf, -np.inf, np.nan, np.inf
    tuned, plain = both(lambda x: F.cumsum(x, axis, **options), x, x64=x64)
    assert tuned.dtype == plain.dtype
    np.testing.assert_array_equal(tuned.astype(float), plain.astype(float))


@pytest.mark.parametrize("x64", [False, True])
def test_cumsum_does_not_drift(both, x64):
    x = np.full((4, 100_000), 0.1, np.float32)
    tuned, _ = both(F.cumsum, x, x64=x64)
    np.testing.assert_allclose(tuned, np.cumsum(x, 1, np.float64), rtol=2**-23)


def test_cumsum_can_be_transposed():
    x = normal(2**14).round()
    np.testing.assert_array_equal(jax.linear_transpose(F.cumsum, x)(x)[0], x[::-1].cumsum()[::-1])


def test_gelu_is_accurate_in_both_tails(both):
    x = np.linspace(-12, 12, 100_001, dtype=np.float32)
    want = x * special.ndtr(x.astype(np.float64))
    tuned, _ = both(F.gelu, x)
    # Rounding x² moves exp(-x²/2) by that much, however it is computed.
    assert (np.abs(tuned - want) <= (4 + x * x / 2) * 2**-23 * np.abs(want)).all()


def test_gelu_of_special_values(both):
    x = np.resize(np.float32([0, -0.0, np.inf, -np.inf, np.nan, 3e38, -3e38, -20, 1e-30]), 1027)
    tuned, plain = both(F.gelu, x)
    np.testing.assert_allclose(tuned, plain, rtol=3e-7)
    np.testing.assert_array_equal(np.signbit(tuned[tuned == 0]), np.signbit(plain[plain == 0]))


def layer_norm(x):
    return F.layer_norm(x, jnp.ones(x.shape[-1]), jnp.zeros(x.shape[-1]), 1e-5)


def test_layer_norm(both):
    x = normal(1025, 1025)
    x[0] += 1000
    x[1, 5], x[2, 7], x[3] = np.nan, np.inf, 0
    np.testing.assert_allclose(*both(layer_norm, x), rtol=1e-6, atol=1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("call", "shape"), [(F.cumsum, (129, 129)), (F.gelu, (1025,)), (layer_norm, (1024, 1024))]
)
def test_transforms(both, call, shape):
    def transformed(x):
        gradient = jax.grad(lambda x: (call(x) * x).sum())(x)
        return gradient, jax.jvp(call, [x], [x * x])[1], jax.vmap(call)(jnp.stack([x, -x]))

    for tuned, plain in zip(*both(transformed, normal(*shape)), strict=True):
        np.testing.assert_allclose(tuned, plain, rtol=1e-5, atol=1e-5)


def test_exp2(both):
    x = np.float32([*range(-126, 128), *np.linspace(-126, 127.9999, 100_001)])
    tuned, _ = both(F.exp2, x)
    np.testing.assert_array_equal(tuned[:254], np.ldexp(1.0, np.arange(-126, 128)))
    np.testing.assert_allclose(tuned, np.exp2(x.astype(np.float64)), rtol=2**-23)


def test_exp2_of_special_values(both):
    x = np.resize(np.float32([-0.0, np.inf, -np.inf, np.nan, 128, 3e38, -3e38, -151, 1e-30]), 1027)
    np.testing.assert_array_equal(*both(F.exp2, x))


def test_a_large_float64_array_gets_no_float32_shortcut():
    x = np.linspace(-200, 200, 2**11)
    np.testing.assert_allclose(F.exp2(Tensor(x)).to_numpy(), np.exp2(x), rtol=1e-13)
    x = np.linspace(-3, 3, 2**11)
    np.testing.assert_allclose(F.gelu(Tensor(x)).to_numpy(), x * special.ndtr(x), rtol=1e-12)
