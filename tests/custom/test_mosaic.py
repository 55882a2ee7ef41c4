"""The route through Mosaic GPU, by lowering it and in that backend's own interpreter."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import PartitionSpec as P

from maxjax import DeviceRef, Tensor, custom
from maxjax import functional as F
from maxjax.custom import _backends, _refs
from maxjax.custom._cuda import lower_for_cuda
from maxjax.custom._registry import look_up
from maxjax.custom._running import Launch
from tests.support import assert_same

pytestmark = pytest.mark.bulk

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def kernel_of(name, outputs=(), writes=()):
    return Launch(look_up(name), outputs, {}, writes, x64=False).kernel("cuda")


@pytest.fixture(autouse=True)
def without_triton(monkeypatch, kernels):
    monkeypatch.setattr(_refs, "has_triton", lambda: False)

    @custom.register("add_to", block=(1, 128))
    def add_to(x_ref, total_ref, old_ref):
        old_ref[...] = total_ref[...]
        total_ref[...] += x_ref[...]


@pytest.fixture
def interpreted(monkeypatch):
    if not hasattr(plgpu, "InterpretGPUParams"):
        pytest.skip("JAX 0.10 has no public interpreter for Mosaic GPU")
    interpret = plgpu.InterpretGPUParams()
    monkeypatch.setattr(pl, "kernel", functools.partial(pl.kernel, interpret=interpret))


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_a_kernel_on_refs_writes_ragged_tiles(transform):
    shape = (2, 200) if transform is jax.jit else (2, 2, 200)
    x, total = normal(*shape), normal(*shape)
    kernel = kernel_of("add_to", [jax.ShapeDtypeStruct((2, 200), "f4")], (1,))
    assert_same(transform(kernel)(x, total), np.stack([x + total, total]))


@pytest.mark.usefixtures("interpreted")
def test_a_row_kernel_ignores_its_padding():
    x = normal(2, 130) - 5
    assert_same(jax.jit(kernel_of("maxjax.softmax", [x]))(x)[0], scipy.special.softmax(x, -1))


@pytest.mark.usefixtures("interpreted")
def test_the_kv_kernel_writes_whole_tiles_and_the_rest():
    cache, new = normal(2, 3, 130), normal(2, 1, 130)
    kernel = jax.jit(kernel_of("maxjax.kv_cache_write", writes=(0,)))
    got, want = kernel(cache, new, np.array([2, 3]))[0], cache.copy()
    want[0, 2] = new[0, 0]
    assert_same(got, want, rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_a_kernel_that_asks_its_place_lowers(transform):
    @custom.register("place", block=128)
    def place(x_ref, out_ref):
        out_ref[...] = x_ref[...] + pl.program_id(0)

    def call(x):
        return F.custom("place", DeviceRef.GPU(), [x], [jax.ShapeDtypeStruct(x.shape, x.dtype)])

    x = normal(300) if transform is jax.jit else normal(2, 300)
    assert "mosaic_gpu" in lower_for_cuda(transform(call), [x]).as_text()


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_a_write_in_place_lowers_and_still_runs_on_a_cpu(transform):
    def call(x, total):
        total = Tensor(total)
        F.inplace_custom("add_to", DeviceRef.GPU(), [x, total], [total.type])
        return jnp.asarray(total)

    x = normal(2, 256) if transform is jax.jit else normal(3, 2, 256)
    program = lower_for_cuda(transform(call), [x, x]).as_text()
    assert "mosaic_gpu" in program and "output_operand_alias<" in program
    assert_same(jax.jit(transform(call))(x, x), 2 * x)


@pytest.mark.parametrize(
    ("shape", "match"), [((2**16, 128), "too large for CUDA"), ((1, 2**31 + 128), "too long")]
)
def test_sizes_that_cuda_cannot_launch_are_declined(shape, match):
    x = jax.ShapeDtypeStruct(shape, jnp.float32)
    with pytest.raises(NotImplementedError, match=match):
        lower_for_cuda(kernel_of("add_to", [x], (1,)), [x, x])


def count_up(x_ref, out_ref):
    out_ref[0] = x_ref[0]

    @pl.loop(0, 4)
    def add(step):
        out_ref[0] += x_ref[step]


def take_old_value(x_ref, out_ref):
    out_ref[1] = jax.ref.swap(out_ref, 0, x_ref[0])


@pytest.mark.parametrize("kernel", [count_up, take_old_value])
def test_a_kernel_whose_threads_would_race_is_declined(kernel):
    custom.register("op")(kernel)
    x = normal(4)
    with pytest.raises(NotImplementedError, match="race"):
        lower_for_cuda(kernel_of("op", [x]), [x])


def test_a_scalar_that_is_only_stored_lowers():
    @custom.register("total")
    def total(x_ref, out_ref):
        out_ref[...] = x_ref[...].sum()

    assert "mosaic_gpu" in lower_for_cuda(kernel_of("total", [normal()]), [normal(128)]).as_text()


@pytest.mark.parametrize("spread_by", ["vmap", "shard_map"])
def test_the_reference_runs_on_a_mesh_that_the_kernel_cannot(spread_by):
    def softmax(x):
        out_type = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return F.custom("maxjax.softmax", DeviceRef.GPU(), [x], [out_type])[0]

    x = normal(2, 128)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))):
        spread = {"vmap": jax.vmap(softmax), "shard_map": jax.shard_map(softmax, out_specs=P("d"))}
        got = jax.jit(spread[spread_by])(jax.device_put(x, P("d")))
    assert_same(got, scipy.special.softmax(x, -1))


def test_an_older_gpu_is_declined(monkeypatch):
    monkeypatch.setattr(_backends, "accelerator_count", lambda: 1)
    monkeypatch.setattr(
        _backends, "jax_device", lambda _: SimpleNamespace(compute_capability="8.0")
    )
    x = normal(2, 128)
    with pytest.raises(NotImplementedError, match="H100"):
        lower_for_cuda(kernel_of("maxjax.softmax", [x]), [x])
