"""Where a tuned lowering is used, and where the plain definition is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import InferenceSession
from maxjax import functional as F
from tests.support import compile_graph, tensor_type

X = np.random.default_rng(0).integers(-99, 99, (32, 512)).astype(np.float32)


def call(x):
    return [F.argsort(x), F.cumsum(x), F.argmax(x)]


def check(results):
    wanted = np.argsort(X, kind="stable"), X.cumsum(1), X.argmax(1, keepdims=True)
    for got, want in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(got, want)


def test_a_gpu_gets_the_plain_definition():
    traced = jax.jit(F.argsort).trace(X)
    assert "stablehlo.sort" not in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "stablehlo.sort" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("rows", [32, "rows"])
def test_saved_models(tmp_path, rows):
    compile_graph(call, tensor_type(np.float32, [rows, 512])).save(tmp_path / "model")
    check(InferenceSession().load(tmp_path / "model")(X))


def test_shard_map():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ["rows"])
    mapped = jax.shard_map(call, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    check(result[32:] for result in jax.jit(mapped)(jnp.tile(X, (2, 1))))


@pytest.mark.parametrize("function", [F.argsort, F.cumsum])
def test_loops_become_one_kernel(function):
    """Step by step they would be slower than the plain definitions."""
    x = jax.device_put(X, jax.devices("cpu")[0])
    for transformed, operand in [(function, x), (jax.vmap(function), x[None].repeat(2, 0))]:
        assert "xla_cpu_small_call" in jax.jit(transformed).lower(operand).compile().as_text()


def test_a_plain_derivative_lies_in_no_branch():
    """There, JAX 0.10 would run a convolution's ten times slower."""
    x, filter = jnp.ones((1, 4, 4, 2), "bfloat16"), jnp.ones((3, 3, 2, 2), "bfloat16")
    assert "cond[" in str(jax.make_jaxpr(F.conv2d)(x, filter))
    assert "cond[" not in str(jax.make_jaxpr(jax.grad(lambda x: F.conv2d(x, filter).sum()))(x))


SIGNS = np.where(X < 0, -1, 1).astype(np.float32)
IMAGE, TAPS = X[:6, :24].reshape(1, 6, 6, 4), X[:2, :4]


@pytest.mark.parametrize(
    ("function", "operands", "want"),
    [
        (F.cumprod, [SIGNS], SIGNS.cumprod(1)),
        (lambda x: F.argmax(x, 0), [X.T], X.T.argmax(0, keepdims=True)),
        (
            lambda x, f: F.conv2d(x, f, groups=2),
            [IMAGE, TAPS[None, None]],
            np.concatenate([IMAGE[..., :2] @ TAPS[:, :2], IMAGE[..., 2:] @ TAPS[:, 2:]], -1),
        ),
    ],
    ids=["a product is no sum", "not the last axis", "groups of a pointwise filter"],
)
def test_work_of_the_right_size_but_the_wrong_kind_is_declined(function, operands, want):
    np.testing.assert_array_equal(jax.jit(function)(*operands), want)
