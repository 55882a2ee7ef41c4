"""The tuned convolutions and pools agree with the plain ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from maxjax import functional as F


def whole_numbers(*shape, dtype=np.float32):
    """Their sums are exact in any order."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def spoiled(x):
    x = x.copy()
    x.flat[[0, x.size // 3, x.size // 2, -1]] = np.nan, np.inf, -np.inf, np.inf
    return x


BY_TAPS = [
    (F.conv2d, (2, 9, 7, 5), (3, 3, 1, 5), {"padding": 1}),
    (F.conv2d, (1, 11, 12, 3), (2, 5, 1, 6), {"stride": (2, 3), "padding": (0, 3, 2, 1)}),
    (F.conv2d, (1, 11, 8, 4), (3, 1, 1, 4), {"stride": 2, "dilation": 3}),
    (F.conv3d, (1, 5, 6, 7, 2), (2, 3, 2, 1, 2), {"stride": (1, 2, 1), "padding": 1}),
    (F.conv2d, (2, 47, 43, 33), (3, 3, 1, 33), {"padding": 1}),
    (F.conv2d, (2, 47, 45, 32), (2, 4, 1, 32), {"stride": (2, 3), "padding": (0, 3, 2, 1)}),
    (F.conv3d, (2, 9, 15, 16, 32), (2, 3, 1, 1, 32), {"dilation": (1, 2, 1), "padding": 1}),
    (F.conv2d, (2, 9, 7, 5), (1, 1, 5, 3), {"stride": (2, 1), "padding": (0, 3, 2, 1)}),
    (F.conv3d, (1, 3, 4, 5, 2), (1, 1, 1, 2, 3), {"dilation": 2}),
    (F.conv2d, (2, 7, 6, 400), (3, 2, 400, 450), {"stride": (2, 1), "padding": (0, 3, 2, 1)}),
]
TRANSPOSED = [
    ((4, 4), {"stride": 2, "padding": 1}),
    ((3, 3), {"stride": 2, "padding": 1, "output_paddings": 1}),
    ((2, 2), {"stride": 2, "output_paddings": (1, 0)}),
    ((6, 4), {"stride": (3, 2), "padding": (5, 1, 2, 3), "output_paddings": (2, 1)}),
    ((3, 4), {"stride": (1, 4), "padding": (2, 0, 3, 0), "output_paddings": (0, 3)}),
    ((5, 2), {"stride": (3, 1), "padding": (4, 0, 0, 1)}),
    ((3, 4), {"stride": (2, 4), "padding": (2, 2, 3, 3), "output_paddings": (0, 3)}),
]


@pytest.mark.parametrize(("convolve", "image", "kernel", "options"), BY_TAPS)
def test_depthwise_pointwise_and_mostly_filter(both, convolve, image, kernel, options):
    call = functools.partial(convolve, groups=image[-1] // kernel[-2], **options)
    np.testing.assert_array_equal(
        *both(call, spoiled(whole_numbers(*image)), whole_numbers(*kernel))
    )


@pytest.mark.parametrize(("kernel", "options"), TRANSPOSED)
def test_transposed(both, kernel, options):
    x, filter = spoiled(whole_numbers(2, 7, 6, 3)), whole_numbers(*kernel, 5, 3)
    np.testing.assert_array_equal(
        *both(functools.partial(F.conv2d_transpose, **options), x, filter)
    )


CONVOLUTIONS = [
    (functools.partial(F.conv2d, stride=2), (1, 1, 3, 2)),
    (functools.partial(F.conv2d, stride=2, padding=1, groups=3), (3, 3, 1, 6)),
    (functools.partial(F.conv2d_transpose, stride=2, padding=1), (3, 4, 2, 3)),
    (functools.partial(F.conv2d_transpose, stride=2, padding=1), (2, 4, 2, 3)),
]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("convolve", "kernel"), CONVOLUTIONS)
def test_convolutions_in_other_dtypes(both, convolve, kernel):
    for dtype in (jnp.bfloat16, np.float64):
        operands = whole_numbers(1, 6, 5, 3, dtype=dtype), whole_numbers(*kernel, dtype=dtype)
        np.testing.assert_array_equal(*both(convolve, *operands, x64=True), strict=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("convolve", "kernel"), CONVOLUTIONS)
def test_convolutions_under_transforms(both, convolve, kernel):
    def transformed(x, filter):
        return (
            jax.grad(lambda *operands: jnp.square(convolve(*operands)).sum(), (0, 1))(x, filter),
            jax.jvp(convolve, (x, filter), (-x, filter + 1))[1],
            jax.vmap(convolve)(jnp.stack([x, x + 1]), jnp.stack([filter, -filter])),
        )

    np.testing.assert_equal(*both(transformed, whole_numbers(2, 6, 5, 3), whole_numbers(*kernel)))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (np.float32, {"kernel_size": (3, 3), "stride": 2, "padding": 1}),
        (jnp.bfloat16, {"kernel_size": (2, 3), "stride": (3, 2), "dilation": 2, "ceil_mode": True}),
        (np.int8, {"kernel_size": (2, 2), "padding": 3}),
        (np.bool_, {"kernel_size": (1, 4)}),
    ],
)
def test_pools(both, dtype, options):
    x = whole_numbers(2, 23, 19, 5, dtype=dtype)
    tuned, plain = both(
        lambda x: [pool(x, **options).astype(float) for pool in (F.max_pool2d, F.avg_pool2d)],
        spoiled(x) if jnp.issubdtype(dtype, jnp.floating) else x,
    )
    np.testing.assert_equal(tuned, plain)


def test_max_pool_of_signed_zeros(both):
    x = np.copysign(0, whole_numbers(2, 23, 19, 5))
    tuned, plain = both(lambda x: F.max_pool2d(x, (2, 2)), x)
    np.testing.assert_array_equal(np.signbit(tuned), np.signbit(plain))


@pytest.mark.exhaustive
def test_pools_under_transforms(both):
    def pooled(x):
        return F.avg_pool2d(x, (2, 2), padding=1) + F.max_pool2d(x, (2, 2), padding=1)

    def transformed(x):
        gradient = jax.grad(lambda x: jnp.square(pooled(x)).sum())(x)
        return gradient, jax.jvp(pooled, [x], [-x]), jax.vmap(pooled)(jnp.stack([x, -x]))

    np.testing.assert_equal(*both(transformed, whole_numbers(2, 23, 19, 5)))


def test_a_padded_depthwise_convolution_reads_nothing_out_of_bounds():
    convolve = functools.partial(F.conv2d, padding=(1, 1, 1, 1), groups=32)
    checked = checkify.checkify(convolve, checkify.index_checks)
    error, result = checked(jnp.ones((2, 48, 48, 32)), jnp.ones((3, 3, 1, 32)))
    assert error.get() is None
    assert result[0, :2, :2, 0].tolist() == [[4, 6], [6, 9]]
