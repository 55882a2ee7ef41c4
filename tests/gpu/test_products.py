"""The values of quantized products, convolutions and scans, in their forms for a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import Tensor
from maxjax import functional as F
from maxjax.ops._tuned import panels
from tests.quantized import ENCODINGS, blocks, normal

pytestmark = [pytest.mark.bulk, pytest.mark.usefixtures("gpu_forms")]
slow = pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def _narrow_panels(monkeypatch):
    monkeypatch.setattr(panels, "_GPU_PANEL_BYTES", 1)


def assert_rounded(got, want, dtype, size, times=1):
    """Allows `times` roundings to the dtype, and float32's error on terms that add up to `size`."""
    assert (got.dtype, got.shape) == (dtype, want.shape)
    bound = times * float(jnp.finfo(dtype).eps) / 2 * np.abs(want) + 1e-6 * size
    assert (np.abs(np.asarray(got).astype(float) - want) <= bound).all()


def assert_qmatmul(got, x, matrix):
    factor = x.dtype if x.dtype.itemsize == 2 else np.float32
    wide, matrix = x.astype(float), matrix.astype(factor).astype(float)
    assert_rounded(got, wide @ matrix.T, x.dtype, np.abs(wide) @ np.abs(matrix).T)


@pytest.mark.parametrize(
    ("encoding", "dtype", "rows", "outputs"),
    [
        ("Q4_0", "bfloat16", 3, 301),  # three panels, of which the last overlaps
        *(pytest.param(name, "float16", 5, 256, marks=slow) for name in ENCODINGS),
        pytest.param("Q4_K", "float32", 3, 301, marks=slow),
        pytest.param("Q8_0", "bfloat16", 1, 301, marks=slow),
        pytest.param("Q6_K", "bfloat16", 17, 7, marks=slow),
    ],
)
def test_qmatmul(encoding, dtype, rows, outputs):
    data, matrix = blocks(encoding, outputs, 1024)
    x = normal(rows, 1024).astype(dtype)
    assert_qmatmul(F.qmatmul(encoding, None, jnp.asarray(x), data), x, matrix)


@slow
@pytest.mark.parametrize("transform", ["vmap", "shard_map"])
def test_qmatmul_of_mapped_rows(transform):
    data, matrix = blocks("Q4_0", 300, 64)
    mesh = jax.sharding.Mesh(jax.devices()[:2], ["rows"])
    spread = jax.shard_map(mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    mapped = {"vmap": jax.vmap, "shard_map": spread}[transform]
    x = normal(4, 64).astype(jnp.bfloat16)
    assert_qmatmul(jax.jit(mapped(lambda x: F.qmatmul("q4_0", None, x, data)))(x), x, matrix)


@slow
@pytest.mark.parametrize("rows", [1, 2])
def test_a_gradient_adds_up_its_panels_in_float32(rows):
    """Each of 600 panels adds 128, which a total in bfloat16 would drop from 2**15 on."""
    data = F.quantize("q4_0", jnp.ones((600 * 128, 32)))
    gradient = jax.grad(lambda x: F.qmatmul("q4_0", None, x, data).astype("float32").sum())
    got = jax.jit(gradient)(jnp.ones((rows, 32), jnp.bfloat16))
    np.testing.assert_array_equal(got, np.full((rows, 32), 600 * 128))


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=slow)])
def test_a_convolution_and_its_gradient_add_up_in_float32(dtype):
    x, filter = normal(2, 5, 6, 64).astype(dtype), normal(3, 3, 64, 8).astype(dtype)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), (1, 2))
    factors = windows, filter.astype(float)
    want, size = (np.einsum("nhwcrs,rscf->nhwf", *map(f, factors)) for f in (np.positive, np.abs))

    def result_and_gradient(x, filter):
        total = jax.grad(lambda filter: F.conv2d(x, filter).sum())
        return F.conv2d(x, filter), total(filter)

    got, gradient = jax.jit(result_and_gradient)(x, filter)
    assert_rounded(got, want, dtype, size)
    sums = np.einsum("nhwcrs,f->rscf", windows, np.ones(8))
    assert_rounded(gradient, sums, dtype, np.abs(x.astype(float)).sum((0, 1, 2)).max())


def test_scans_stay_accurate_in_float32():
    x = np.full(100_000, 0.1, np.float32)
    np.testing.assert_allclose(F.cumsum(Tensor(x)), np.cumsum(x, dtype=float), rtol=1e-6)
    x = 1 + normal(3, 20) / 4
    want = np.cumprod(x[:, ::-1], 1, dtype=float)[:, ::-1]
    np.testing.assert_allclose(F.cumprod(Tensor(x), reverse=True), want, rtol=20 * 2.0**-24)
