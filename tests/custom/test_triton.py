"""Triton's limits and precision: run on a GPU, and else lowered for one."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from maxjax import DeviceRef, custom
from maxjax import functional as F
from maxjax.custom import _triton
from maxjax.custom._cuda import lower_for_cuda
from tests.support import assert_same

ON_GPU = jax.default_backend() == "gpu"
needs_triton = pytest.mark.skipif(not _triton.has_triton(), reason="this JAX has no Triton")
rng = np.random.default_rng(0)


def call_for(like):
    out_type = jax.ShapeDtypeStruct(like.shape, like.dtype)
    return lambda *arrays: F.custom("op", DeviceRef.GPU(), list(arrays), [out_type])[0]


def launcher_for(kernel, with_options=True):
    def launcher(*arrays, out_types, interpret):
        options = importlib.import_module(_triton.TRITON).CompilerParams() if with_options else None
        launch = pl.pallas_call(kernel, out_types, interpret=interpret, compiler_params=options)
        return jax.jit(launch)(*arrays)

    return launcher


def register(form, kernel, reference):
    if form == "on_refs":
        custom.register("op", reference=reference)(kernel)
    else:
        custom.register_launcher("op", reference=reference)(launcher_for(kernel))


def uses_a_kernel(arrays, like):
    return "custom_call" in lower_for_cuda(call_for(like), arrays).as_text()


def assert_falls_back(x, want, match):
    assert not uses_a_kernel([x], want)
    assert_same(jax.jit(call_for(want))(x), want, rtol=0, atol=0)
    with pytest.raises(AssertionError, match=f"op: the kernel does not compile .*{match}"):
        custom.check("op", [x])


def double(x_ref, out_ref):
    out_ref[...] = x_ref[...].astype(out_ref.dtype) * 2


def doubled(x):
    return x.astype("float32") * 2


@needs_triton
@pytest.mark.parametrize("form", ["on_refs", "launcher"])
def test_an_oversized_tile_falls_back(form):
    register(form, double, doubled)
    x = np.arange(2**21, dtype="f4")
    assert_falls_back(x, x + x, r"1048576 elements in a value, got shape \[2097152\]")


@needs_triton
def test_a_launcher_that_names_no_backend_is_checked_too():
    custom.register_launcher("op", reference=doubled)(launcher_for(double, with_options=False))
    x = np.arange(2**21, dtype="f4")
    setting = "jax_pallas_use_mosaic_gpu"
    was_on = getattr(jax.config, setting, False)
    try:
        if was_on:
            jax.config.update(setting, False)
        assert_falls_back(x, x + x, "1048576 elements")
    finally:
        if was_on:
            jax.config.update(setting, True)


@needs_triton
def test_an_oversized_value_in_a_loop_falls_back():
    def count_smaller(x):
        return (x[:, None] > x[None, :]).astype("float32").sum(1)

    @custom.register("op", reference=count_smaller)
    def rank(x_ref, out_ref):
        @pl.loop(0, 2)
        def again(_):
            out_ref[...] = count_smaller(x_ref[...])

    x = rng.permutation(2048).astype("f4")
    assert_falls_back(x, x, r"\[2048, 2048\]")


@needs_triton
def test_a_large_ref_that_is_read_in_parts_gets_the_kernel():
    @custom.register("op", reference=lambda x: x[-1])
    def last_row(x_ref, out_ref):
        out_ref[...] = x_ref[2**14 - 1]

    x = np.arange(2**21, dtype="f4").reshape(-1, 128)
    assert uses_a_kernel([x], x[0])
    assert_same(jax.jit(call_for(x[0]))(x), x[-1])


@needs_triton
@pytest.mark.parametrize("form", ["on_refs", "launcher"])
def test_float4_falls_back(form):
    register(form, double, doubled)
    x = np.tile(np.array([0, 0.5, -1.5, 6], "f4"), 32)
    assert_falls_back(x.astype(jnp.float4_e2m1fn), x + x, "float4")


@needs_triton
@pytest.mark.parametrize("form", ["on_refs", "launcher"])
def test_a_card_before_ampere_falls_back(form, monkeypatch):
    monkeypatch.setattr(_triton, "accelerator_count", lambda: 1)
    monkeypatch.setattr(_triton, "accelerator_architecture_name", lambda: "sm_75")
    register(form, double, doubled)
    x = np.arange(128, dtype="f4")
    assert_falls_back(x, x + x, "8.0 or more, got sm_75")


def multiply(x_ref, y_ref, out_ref):
    out_ref[...] = x_ref[...] @ y_ref[...]


def precisions(function, *arrays):
    text = str(jax.make_jaxpr(function)(*arrays))
    return text.count("dot_general["), text.count("Precision.HIGHEST, Precision.HIGHEST")


@needs_triton
@pytest.mark.parametrize("form", ["on_refs", "launcher"])
def test_a_product_is_true_float32_unless_the_user_chose(form):
    register(form, multiply, jnp.matmul)
    x, y = rng.uniform(1, 2, (2, 32, 32)).astype("f4")
    assert uses_a_kernel([x, y], x)
    assert precisions(call_for(x), x, y) == (2, 2)  # the kernel's and the reference's
    want = (x.astype("f8") @ y).astype("f4")
    assert_same(jax.jit(call_for(x))(x, y), want, rtol=2e-6, atol=0)  # TF32 is off by 1e-4
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions(call_for(x), x, y) == (2, 0)


def test_the_products_of_a_reference_and_a_gradient_are_true_float32():
    def gradient(x, y, cotangent):
        return cotangent @ y.T, x.T @ cotangent

    custom.register("op", reference=jnp.matmul, gradient=gradient)(multiply)
    x = np.ones((3, 3), "f4")
    assert precisions(jax.grad(lambda x, y: call_for(x)(x, y).sum()), x, x) == (3, 3)


@needs_triton
@pytest.mark.skipif(not ON_GPU, reason="only the compiler knows")
def test_a_product_that_overflows_shared_memory_falls_back():
    def product(x, y):
        return jnp.dot(x, y, preferred_element_type="float32")

    @custom.register("op", reference=product)
    def long_product(x_ref, y_ref, out_ref):
        out_ref[...] = product(x_ref[...], y_ref[...])

    x = rng.integers(-2, 3, (64, 2048)).astype("f4")
    arrays, want = [x.astype("f2"), x.T.astype("f2")], x @ x.T
    assert_same(jax.jit(call_for(want))(*arrays), want, rtol=0, atol=0)
