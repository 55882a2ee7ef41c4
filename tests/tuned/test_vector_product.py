"""A CPU is not asked for full precision in products with a vector, and gives it anyway."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.sharding import PartitionSpec as P

from maxjax import functional as F
from maxjax._kit.portable import exporting
from maxjax._types.defaults import setting


@pytest.fixture
def newest(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", max(jax.__version_info__, (0, 12, 2)))


def normal(shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def asks(function, arrays, platform):
    lowered = jax.jit(function).trace(*arrays).lower(lowering_platforms=(platform,))
    return "HIGHEST" in lowered.as_text()


def attention(query, key):
    weights = scipy.special.softmax(np.einsum("bqhd,bkhd->bhqk", query, key) / 8, -1)
    return np.einsum("bhqk,bkhd->bqhd", weights, key)


@pytest.mark.usefixtures("newest")
@pytest.mark.parametrize(
    ("call", "expected", "shapes"),
    [
        (F.matmul, np.matmul, [(131,), (131, 67)]),
        (F.matmul, np.matmul, [(67, 131), (131, 1)]),
        (F.matmul, np.matmul, [(3, 1, 67), (3, 67, 53)]),
        (lambda x, w: F.tensordot(x, w, (1, 1)), np.inner, [(1, 131), (67, 131)]),
        (lambda x, w: F.tensordot(x, w, (1, 1)), np.inner, [(1, 259), (257, 259)]),
        (F.conv2d, np.matmul, [(1, 1, 1, 131), (1, 1, 131, 67)]),
        (
            lambda query, key: F.scaled_dot_product_attention(query, key, key),
            attention,
            [(1, 1, 2, 64), (1, 67, 2, 64)],
        ),
    ],
)
def test_only_other_platforms_are_asked(call, expected, shapes):
    arrays = list(map(normal, shapes))
    assert (asks(call, arrays, "cpu"), asks(call, arrays, "cuda")) == (False, True)
    want = expected(*(x.astype(float) for x in arrays))
    np.testing.assert_allclose(jax.jit(call)(*arrays), want, rtol=0, atol=5e-5)


@pytest.mark.usefixtures("newest")
def test_derivatives_and_sharded_weights():
    x, weight = normal((1, 133)), normal((133, 256))
    gradient = jax.jit(jax.grad(lambda x: F.matmul(x, weight).sum()))(x)
    np.testing.assert_allclose(gradient[0], weight.astype(float).sum(1), rtol=0, atol=5e-5)

    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    columns = P(None, "d")
    parallel = jax.shard_map(F.matmul, mesh=mesh, in_specs=(P(), columns), out_specs=columns)
    assert not asks(parallel, [x, weight], "cpu")
    want = x.astype(float) @ weight
    np.testing.assert_allclose(jax.jit(parallel)(x, weight), want, rtol=0, atol=5e-5)


@pytest.mark.usefixtures("newest")
def test_an_algorithm_that_the_user_chose_is_kept():
    arrays = normal((1, 135)), normal((135, 67))
    with jax.default_matmul_precision("BF16_BF16_F32"):
        assert "bf16" in jax.jit(F.matmul).lower(*arrays).as_text()
    with jax.default_matmul_precision("highest"):
        assert not asks(F.matmul, arrays, "cpu")


def test_a_saved_program_is_ready_for_any_jax():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 137"), jnp.float32)
    weight = normal((137, 67))
    with setting(exporting, True):
        exported = jax.export.export(jax.jit(F.matmul), platforms=["cpu", "cuda"])(rows, weight)
    x = normal((1, 137))
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(exported.call).lower(x, weight).compile()
    assert "HIGHEST" in exported.mlir_module() and "highest" not in compiled.as_text()
    np.testing.assert_allclose(compiled(x, weight), x.astype(float) @ weight, rtol=0, atol=5e-5)
