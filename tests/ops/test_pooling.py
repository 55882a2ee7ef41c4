import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from maxjax import functional as F
from maxjax.errors import ArgumentError, DTypeError, ShapeError
from maxjax.graph import Dim
from tests.drawing import assert_on_draws, typed
from tests.support import MODES, Case, assert_named_dims, assert_refuses

pytestmark = pytest.mark.bulk


def whole_numbers(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(dtype)


def pool(reduce, x, kernel, stride, dilation=(1, 1), padding=(0, 0), ceil_mode=False):
    """Applies `reduce` to the `[batch, pixels, channels]` of each window, less its padding."""
    axes = []
    for n, k, s, d, p in zip(x.shape[1:3], kernel, stride, dilation, padding, strict=True):
        count = int((np.ceil if ceil_mode else np.floor)((n + 2 * p - d * (k - 1) - 1) / s)) + 1
        windows = (i * s - p + d * np.arange(k) for i in range(count))
        axes.append([window[(window >= 0) & (window < n)] for window in windows])
    result = np.empty((len(x), *map(len, axes), x.shape[3]), x.dtype)
    for i, j in np.ndindex(result.shape[1:3]):
        pixels = x[:, axes[0][i]][:, :, axes[1][j]].reshape(len(x), -1, x.shape[3])
        result[:, i, j] = reduce(pixels.astype(np.float64))
    return result


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["max", "mean", "mean of pixels"])
@assert_on_draws(
    ["float32", "float64", "int8", "int64"],
    image=pairs(1, 7),
    arguments=st.tuples(pairs(1, 3), pairs(1, 3), pairs(1, 2), pairs(0, 3), st.booleans()),
)
def test_pools_agree_with_a_loop(kind, dtype, image, arguments):
    x = typed(whole_numbers(2, *image, 2), dtype)
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(dtype).min
    call, reduce = {
        "max": (lambda x: F.max_pool2d(x, *arguments), lambda w: w.max(1, initial=lowest)),
        "mean": (lambda x: F.avg_pool2d(x, *arguments), lambda w: w.sum(1) / np.prod(arguments[0])),
        "mean of pixels": (
            lambda x: F.avg_pool2d(x, *arguments, count_boundary=False),
            lambda w: w.sum(1) / max(w.shape[1], 1),
        ),
    }[kind]
    want = pool(reduce, x, *arguments)
    if want.size:
        holds_lowest_int64 = dtype == "int64" and lowest in want  # which int32 cannot hold
        modes = [mode for mode in MODES if mode != "jit32" or not holds_lowest_int64]
        return Case(call, [x], want, modes)
    assert_refuses(call, [x], ShapeError, "the window spans")
    return None


@pytest.mark.torch
def test_max_pool_gives_the_gradient_to_the_first_maximum():
    import torch

    x = whole_numbers(2, 7, 8, 2)
    image = torch.tensor(x, requires_grad=True)
    maxima = torch.max_pool2d(image.permute(0, 3, 1, 2), (3, 2), (2, 1), (1, 1), (2, 3))
    (maxima**2).sum().backward()

    def loss(x):
        return (F.max_pool2d(x, (3, 2), (2, 1), (2, 3), 1) ** 2).sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(x), image.grad)
    np.testing.assert_array_equal(jax.jit(jax.jacfwd(loss))(x), image.grad)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.max_pool2d(x, 2, 2, 2, 4, ceil_mode=True),
        lambda x: F.avg_pool2d(x, 2, 2, 2, 4, ceil_mode=True, count_boundary=False),
    ],
    ids=["max", "avg"],
)
def test_windows_of_padding_have_no_gradient(call):
    x = np.arange(12, dtype=np.float32).reshape(1, 3, 4, 1)
    forward, reverse = jax.jit(lambda x: (jax.jacfwd(call)(x), jax.jacrev(call)(x)))(x)
    np.testing.assert_array_equal(forward, reverse)
    # The derivative along all ones is 1 for a window that holds a pixel.
    want = pool(lambda w: w.size > 0, x, (2, 2), (2, 2), (2, 2), (4, 4), ceil_mode=True)
    np.testing.assert_array_equal(reverse.sum((4, 5, 6, 7)), want)


def test_max_pool_propagates_nan():
    x = jnp.array([1, np.nan, 3, 2]).reshape(1, 1, 4, 1)
    np.testing.assert_array_equal(F.max_pool2d(x, (1, 2)).ravel(), [np.nan, np.nan, 3])


def test_max_pool_of_a_mask():
    x = jnp.array([False, False, True]).reshape(1, 1, 3, 1)
    assert F.max_pool2d(x, (1, 2), padding=(0, 1)).ravel().tolist() == [False, False, True, True]


@pytest.mark.parametrize("dtype", [jnp.uint8, jnp.bfloat16])
def test_avg_pool_sums_in_a_wider_dtype(dtype):
    got = F.avg_pool2d(jnp.full((1, 20, 20, 1), 255, dtype), 20)
    assert (got.dtype, got.item()) == (dtype, 255)


def test_avg_pool_of_extreme_integers():
    x = jnp.array([-(2**31), 2**31 - 1], jnp.int32).reshape(1, 1, 1, 2)
    assert F.avg_pool2d(x, 9, padding=4).ravel().tolist() == [-(2**31 // 81), (2**31 - 1) // 81]
    assert F.avg_pool2d(jnp.tile(x, (1, 2, 2, 1)), 2).tolist() == x.tolist()


def test_named_dims():
    assert_named_dims(
        lambda x: F.max_pool2d(x, (3, 2), 2, padding=(1, 0), ceil_mode=True),
        [["n", "h", "w", 2]],
        [["n", Dim("h") // 2 + 1, (Dim("w") + 1) // 2, 2]],
        lambda x: pool(lambda w: w.max(1), x, (3, 2), (2, 2), padding=(1, 0), ceil_mode=True),
        sizes=[{"n": 2, "h": 6, "w": 5}, {"n": 1, "h": 1, "w": 1}],
    )


def test_a_named_kernel_pools_the_whole_image():
    assert_named_dims(
        lambda x: F.avg_pool2d(x, x.shape[1:3]),
        [["n", "h", "w", 2]],
        [["n", 1, 1, 2]],
        lambda x: x.mean((1, 2), keepdims=True),
        sizes=[{"n": 2, "h": 6, "w": 5}, {"n": 0, "h": 1, "w": 1}],
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([(5, 5)], r"(?s)spans 5, but input has height 3\..*F.permute\(input, \[0, 2, 3, 1\]\)"),
        ([(2, 0)], "kernel_size must be at least 1"),
        ([(2, 2, 2)], r"kernel_size must be an int or \(height, width\)"),
        ([2, 0], "stride must be at least 1"),
        ([2, 1, 1, -1], "padding must not be negative"),
    ],
)
def test_says_what_is_wrong(arguments, message):
    x = whole_numbers(1, 3, 8, 8)
    assert_refuses(lambda x: F.avg_pool2d(x, *arguments), [x], ArgumentError, message)


def test_complex_numbers_have_no_maximum():
    x = np.ones((1, 2, 2, 1), np.complex64)
    assert_refuses(lambda x: F.max_pool2d(x, 2), [x], DTypeError, "must be real")
