import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from scipy.signal.windows import hann

from maxjax import functional as F
from maxjax.dtype import DType
from maxjax.errors import ArgumentError, DTypeError
from maxjax.graph import Dim
from tests.drawing import assert_on_draws
from tests.support import Case, assert_matches, assert_named_dims, assert_refuses

pytestmark = pytest.mark.bulk


@pytest.mark.parametrize("form", ["real", "pairs", "complex"])
@assert_on_draws(
    ["float32", "float64"],
    kept=2,
    shape=st.lists(st.integers(2, 5), min_size=1, max_size=3),
    n=st.none() | st.integers(0, 9),
    axis=st.integers(-4, 4),
    normalization=st.sampled_from(F.Normalization),
)
def test_irfft_agrees_with_numpy(form, dtype, shape, n, axis, normalization):
    pairs = np.random.default_rng(0).normal(size=(*shape, 2)).astype(dtype)
    bins = pairs[..., 0] if form == "real" else pairs[..., 0] + 1j * pairs[..., 1]
    return Case(
        lambda x: F.irfft(x, n, axis, normalization, input_is_complex=form == "pairs"),
        [pairs if form == "pairs" else bins],
        np.fft.irfft(bins, n or None, axis % len(shape), normalization.value).astype(dtype),
        atol=1e-5 if dtype == "float32" else None,
    )


@pytest.mark.parametrize(
    ("dtype", "result"),
    [(jnp.bfloat16, jnp.bfloat16), (jnp.float16, jnp.float16), (jnp.int32, jnp.float32)],
)
def test_irfft_dtypes(dtype, result):
    assert_matches(F.irfft, [np.array([4, 2, 0], dtype)], np.array([2, 1, 0, 1], result))


def test_a_complex_dtype_has_no_axis_of_pairs():
    bins = np.array([[1 + 2j, 3 - 1j]], np.complex64)
    np.testing.assert_allclose(F.irfft(bins, input_is_complex=True), np.fft.irfft(bins))


def test_irfft_of_nothing():
    assert F.irfft(jnp.ones((0, 3))).shape == (0, 4)
    assert F.irfft(jnp.ones(0), n=2).tolist() == [0, 0]


def test_named_dims_through_irfft():
    assert_named_dims(
        lambda x: F.irfft(x, input_is_complex=True),
        [["b", "m", 2]],
        [["b", Dim("m") * 2 - 2]],
        lambda x: np.fft.irfft(x[..., 0] + 1j * x[..., 1]),
        sizes=[{"b": 2, "m": 4}, {"b": 1, "m": 2}],
    )


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((3, 1), {}, "needs 2 bins or more, got 1"),
        ((3,), {"n": -2}, "n must be at least 1"),
        ((), {}, "rank 1 or more"),
        ((2,), {"input_is_complex": True}, r"must have shape \[..., bins, 2\]"),
        ((3,), {"normalization": "unit"}, "normalization must be one of .*'ortho'"),
    ],
)
def test_irfft_says_what_is_wrong(shape, options, message):
    x = np.ones(shape, np.float32)
    assert_refuses(lambda x: F.irfft(x, **options), [x], ArgumentError, message)


def test_a_long_hann_window_is_symmetric_and_accurate_at_its_ends():
    window = np.asarray(F.hann_window(4001, periodic=False))
    np.testing.assert_array_equal(window, window[::-1])
    np.testing.assert_allclose(window, hann(4001), rtol=1e-6)


def test_a_hann_window_of_a_named_length():
    assert_named_dims(
        lambda x: F.hann_window(x.shape[0]),
        [["n"]],
        [["n"]],
        lambda x: hann(len(x), sym=False).astype(np.float32),
        sizes=[{"n": 6}, {"n": 1}, {"n": 0}],
    )


def test_a_hann_window_is_not_of_integers():
    with pytest.raises(DTypeError, match="dtype must be a float type, got int32"):
        F.hann_window(4, dtype=DType.int32)
