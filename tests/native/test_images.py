"""Convolutions, pools and norms, against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import maxjax
from maxjax import Tensor, TensorType
from maxjax import functional as F
from maxjax.engine import _edges
from tests.native.support import assert_near, compile_for, normal, op_counts, run_all, wide

pytestmark = [pytest.mark.bulk, pytest.mark.filterwarnings("ignore:invalid value")]


def windows(x, size, stride=(1, 1), dilation=(1, 1), padding=(0, 0, 0, 0), fill=0):
    """Returns `[batch, height, width, channels, *size]`."""
    x = np.pad(wide(x), [(0, 0), padding[:2], padding[2:], (0, 0)], constant_values=fill)
    spans = [(n - 1) * step + 1 for n, step in zip(size, dilation, strict=True)]
    all_ = np.lib.stride_tricks.sliding_window_view(x, spans, (1, 2))
    return all_[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]


def convolved(x, filter, **options):
    return np.einsum("nhwcrs,rscf->nhwf", windows(x, filter.shape[:2], **options), wide(filter))


def drawn_convolution(rng, channels, dtype):
    size, stride, dilation = rng.integers(1, [[5, 5], [4, 4], [3, 3]]).tolist()
    padding = tuple(rng.integers(0, 5, 4).tolist())
    x = normal(rng, rng.integers(0, 4), *rng.integers(8, 15, 2), channels)
    x[:1, 2, 3, 0] = np.inf
    filter = normal(rng, *size, channels, rng.integers(8, 70), dtype=dtype)
    return x, filter, {"stride": stride, "dilation": dilation, "padding": padding}


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_convolutions_of_drawn_sizes(kernels, dtype):
    rng = np.random.default_rng(1)
    cases = [drawn_convolution(rng, channels, dtype) for channels in (1, 3, 3, 5, 31, 32, 77, 600)]
    cases.append((normal(rng, 1, 2, 2, 9), normal(rng, 2, 2, 9, 20, dtype=dtype), {}))
    calls = [
        (functools.partial(F.conv2d, filter=Tensor(w), **options), [x]) for x, w, options in cases
    ]
    for got, (x, w, options) in zip(run_all(calls, "product"), cases, strict=True):
        assert_near(got, convolved(x, w, **options))


def test_3_by_3_filters_over_many_channels(kernels):
    rng, cases = np.random.default_rng(0), []
    for shape, outputs, padding in [
        ((3, 7, 7, 32), 40, (1, 1, 1, 1)),
        ((1, 8, 150, 37), 300, (0, 0, 0, 3)),
        ((5, 9, 12, 300), 33, (2, 0, 1, 4)),
    ]:
        x = normal(rng, *shape)
        x[0, 1, 2, 3], x[0, 5, 5, 0], x[0, 6, 0, 1] = np.inf, np.nan, 1e20
        cases += [
            (images, filter, padding)
            for filter in [normal(rng, 3, 3, shape[3], outputs)]
            for images in (x, x[-1:])
        ]
    calls = [(functools.partial(F.conv2d, filter=w, padding=p), [x]) for x, w, p in cases]
    results = run_all(calls, "product")
    for got, (x, w, padding) in zip(results, cases, strict=True):
        assert_near(got, convolved(x, w, padding=padding))
    for batch, last in zip(results[::2], results[1::2], strict=True):
        np.testing.assert_array_equal(batch[-1:], last)


def test_other_layouts_with_a_bias_and_a_residual():
    rng = np.random.default_rng(0)
    x, w, bias = normal(rng, 2, 6, 9, 9), normal(rng, 3, 3, 9, 9), normal(rng, 9)
    first, torch_filter = x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1)
    options = {"padding": 1, "bias": bias, "input_layout": "NCHW", "filter_layout": "FCRS"}

    def forward(x, first):
        block = F.relu(F.conv2d(first, torch_filter, **options) + first)
        return block, F.conv1d(x[:, 0], w[0], stride=2, bias=bias)

    compiled = compile_for(forward, x, first)
    assert op_counts(compiled)["product"] == 2 and "relu" not in op_counts(compiled)
    block, line = map(np.asarray, compiled(x, first))
    want = (convolved(x, w, padding=(1,) * 4) + bias + x).clip(0)
    assert_near(block.transpose(0, 2, 3, 1), want)
    assert_near(line, convolved(x[:, :1], w[:1], stride=(1, 2))[:, 0] + bias)
    on_cpu = jax.device_put((x, first), jax.devices("cpu")[0])
    (block, _), _ = jax.jvp(compiled, on_cpu, on_cpu)
    assert_near(np.asarray(block).transpose(0, 2, 3, 1), want)


def test_images_of_any_size():
    rng = np.random.default_rng(0)
    w = normal(rng, 3, 3, 2, 8)

    def forward(x):
        return F.max_pool2d(F.conv2d(x + 1, w, padding=1) - 9, 3, stride=2, padding=1)

    compiled = maxjax.compile(forward, TensorType("float32", ["n", "height", "width", 2]))
    for shape in [(1, 5, 6), (3, 7, 9), (4, 6, 13)]:
        x = normal(rng, *shape, 2)
        y = convolved(x + 1, w, padding=(1,) * 4) - 9
        want = windows(y, (3, 3), (2, 2), padding=(1,) * 4, fill=-np.inf).max((-1, -2))
        assert_near(np.asarray(compiled(x)), want)


def test_max_pools(kernels):
    rng = np.random.default_rng(0)
    images = [normal(rng, 2, 9, 11, channels) for channels in (8, 21, 64)]
    for x in images:
        x[0, 4, 4, -1], x[1, :5, :, 0] = np.nan, -np.inf
    pool = functools.partial(
        F.max_pool2d, kernel_size=(3, 2), stride=(2, 1), dilation=(1, 2), padding=1
    )
    for got, x in zip(run_all([(pool, [x]) for x in images], "max_pool"), images, strict=True):
        want = windows(x, (3, 2), (2, 1), (1, 2), (1,) * 4, -np.inf).max((-1, -2))
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_norms(kernels, dtype):
    rng, calls, wanted = np.random.default_rng(0), [], []
    for width in (16, 37, 1000):
        x, scale, shift = (
            normal(rng, *shape, dtype=dtype) for shape in [(70, width), (width,), (width,)]
        )
        x[0], x[1, 3], x[2, -1], x[3] = 1e6 / 3, np.nan, np.inf, x[3] + 50
        centred = wide(x) - wide(x).mean(-1, keepdims=True)
        for values, weight, offset in [
            (centred, wide(scale), wide(shift)),
            (wide(x), wide(scale) + 1, 0),
        ]:
            wanted.append(
                values / np.sqrt((values**2).mean(-1, keepdims=True) + 1e-5) * weight + offset
            )
        calls.append((functools.partial(F.layer_norm, gamma=scale, beta=shift, epsilon=1e-5), [x]))
        options = {"epsilon": 1e-5, "weight_offset": 1, "multiply_before_cast": True}
        calls.append((functools.partial(F.rms_norm, weight=scale, **options), [x]))
    for got, want in zip(run_all(calls, "norm"), wanted, strict=True):
        assert_near(got, want)


def test_a_layer_norm_of_equal_values_is_its_shift_however_large_they_are(kernels):
    scale, shift = normal(np.random.default_rng(0), 2, 40)
    x = np.float32([[np.finfo("f4").min], [1e37], [0.1], [np.inf]]).repeat(40, 1)
    (got,) = run_all([(lambda x: F.layer_norm(x, scale, shift, 1e-5), [x])], "norm")
    np.testing.assert_array_equal(got, [shift, shift, shift, shift * np.nan])


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_an_rms_norm_rounds_its_factors_as_the_op_does(dtype):
    rng = np.random.default_rng(0)
    x, scale = normal(rng, 4, 64, dtype=dtype), normal(rng, 64)
    scale[0] = 7e4  # which float16 cannot hold
    norm = functools.partial(F.rms_norm, weight=Tensor(scale), epsilon=1e-5, weight_offset=1)
    (got,) = run_all([(norm, [x])], "norm")
    np.testing.assert_array_equal(got, np.asarray(norm(Tensor(x))), strict=True)


@pytest.mark.parametrize("jitted", [True, False])
def test_the_padding_of_images_is_never_read(kernels, monkeypatch, jitted):
    rng = np.random.default_rng(0)
    first, second = normal(rng, 3, 3, 3, 32), normal(rng, 3, 3, 32, 32)

    def net(x):
        x = F.max_pool2d(F.conv2d(x, first, padding=(1, 2, 0, 1)), 3, 2, padding=1)
        return F.conv2d(x, second, padding=1)  # in Winograd's form

    monkeypatch.setattr(_edges, "_blank", lambda shape, dtype: np.full(shape, np.nan, dtype))
    images = maxjax.TensorType("float32", ["b", "h", "w", 3])
    model = maxjax.compile(net, images, buckets={"b": [4], "h": [32], "w": [32]})
    for shape in [(3, 21, 32), (2, 32, 5), (4, 6, 19)][: 3 if jitted else 1]:
        x = normal(rng, *shape, 3)
        with jax.disable_jit(not jitted):
            got = np.asarray(model(x))
        assert_near(got, np.asarray(net(Tensor(x))))
    assert model.explain().count("Compiled") == 1
