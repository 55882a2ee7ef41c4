"""Each built-in kernel against its reference and for CUDA, and each reference against NumPy."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import Tensor, custom
from maxjax import functional as F
from maxjax.errors import DTypeError, OutOfRangeError, ShapeError
from tests.attention import softmax
from tests.support import assert_matches, assert_refuses, assert_same, compile_graph, tensor_type

pytestmark = [pytest.mark.bulk, pytest.mark.filterwarnings("error")]
rng = np.random.default_rng(0)
DTYPES = [np.float32, jnp.bfloat16]


def rms_norm(x, weight):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 0.5) * weight


ROW_KERNELS = {
    "maxjax.softmax": (0, {}, softmax),
    "maxjax.rms_norm": (1, {"epsilon": 0.5}, rms_norm),
    "maxjax.layer_norm": (
        2,
        {"epsilon": 0.5},
        lambda x, weight, bias: rms_norm(x - x.mean(-1, keepdims=True), weight) + bias,
    ),
}


def normal(shape, dtype=np.float32):
    values = rng.normal(-2, 1, shape)
    return values > -2 if dtype is np.bool_ else values.astype(dtype)


def row_operands(name, shape, dtype):
    return [normal(shape, dtype), *(normal(shape[-1], dtype) for _ in range(ROW_KERNELS[name][0]))]


@pytest.mark.parametrize("name", ROW_KERNELS)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 3, 100), np.float32),
        ((5, 1000), jnp.bfloat16),
        ((2, 384), np.float32),
        ((2, 4200), np.float32),  # in three pieces
        ((1,), np.float32),
        ((0, 3), np.float32),
    ],
)
def test_row_kernels_match_their_references_and_lower(name, shape, dtype):
    custom.check(name, row_operands(name, shape, dtype), parameters=ROW_KERNELS[name][1])


@pytest.mark.parametrize("name", ROW_KERNELS)
def test_row_ops_match_numpy(name):
    _, parameters, expected = ROW_KERNELS[name]
    arrays = row_operands(name, (3, 7), np.float32)
    want = expected(*(x.astype(np.float64) for x in arrays)).astype(np.float32)
    assert_matches(
        lambda x, *vectors: F.custom(name, x.device, [x, *vectors], [x.type], parameters),
        arrays,
        want,
        modes=["tensor"],
    )


def write(cache, new, start):
    F.inplace_custom("maxjax.kv_cache_write", cache.device, [cache, new, start])


@pytest.mark.parametrize(
    ("dtype", "rest", "start"),
    [
        (np.float32, (3, 5), np.array([4, 0])),
        (jnp.bfloat16, (1100,), np.int32(1)),
        (np.float32, (2, 128), np.array([2, 3])),
        (np.bool_, (256,), np.int32(2)),
        (np.float32, (), np.array([5, -1])),
    ],
)
def test_the_kv_kernel_matches_its_reference_and_lowers(dtype, rest, start):
    operands = [normal((2, 7, *rest), dtype), normal((2, 3, *rest), dtype), start]
    custom.check("maxjax.kv_cache_write", operands, rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "in_graph"), [(np.float32, False), (jnp.bfloat16, True)])
def test_a_kv_write_lands_or_is_refused_whole(dtype, in_graph):
    want, new = normal((2, 5, 3), dtype), normal((2, 2, 3), dtype)
    cache, run = Tensor(want), write
    if in_graph:
        types = tensor_type(dtype, ["b", "s", 3]).as_buffer(), tensor_type(dtype, ["b", "t", 3])
        run = compile_graph(write, *types, tensor_type("int64", ["b"]))
    run(cache, new, np.array([3, 1]))
    want[0, 3:5], want[1, 1:3] = new
    with pytest.raises(OutOfRangeError, match="start holds 4, but 2 positions"):
        run(cache, new, np.array([0, 4]))
    assert_same(cache, want, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["maxjax.kv_cache_write", "set_row"])
def test_a_write_needs_no_second_copy_of_its_buffer(name, dtype, monkeypatch):
    jit, programs = jax.jit, []

    def noting(function, **options):
        def run(*operands):
            programs.append(jit(function, **options).lower(*operands).compile())
            return programs[-1](*operands)

        return run if "donate_argnums" in options else jit(function, **options)

    @custom.register("set_row")
    def set_row(cache_ref, new_ref, start_ref):
        cache_ref[0, start_ref[...]] = new_ref[0, 0]

    cache = Tensor(np.zeros((1, 1024, 1024), dtype))
    monkeypatch.setattr(jax, "jit", noting)
    F.inplace_custom(name, cache.device, [cache, np.ones((1, 1, 1024), dtype), 3])
    assert programs[0].memory_analysis().temp_size_in_bytes < 2**16


@pytest.mark.parametrize(
    ("name", "arrays", "error", "match"),
    [
        ("softmax", [np.ones(3, "i4")], DTypeError, "x must hold floats"),
        ("rms_norm", [normal((2, 3)), normal(1)], ShapeError, r"weight must have shape \[3\]"),
    ],
)
def test_row_refusals(name, arrays, error, match):
    def call(*values):
        return F.custom(f"maxjax.{name}", None, values, [tensor_type("float32", [3])])

    assert_refuses(call, arrays, error, f"maxjax.{name}: {match}")


@pytest.mark.parametrize(
    ("new", "start", "match"),
    [
        (normal((2, 1, 4)), 0, r"new must have shape \[2, length, 3\]"),
        (normal((2, 1, 3), np.float16), 0, "new is float16 but cache is float32"),
        (normal((2, 1, 3)), 0.0, "start must hold integers"),
        (normal((2, 1, 3)), [0, 0, 0], r"start must have shape \[\] or \[2\]"),
    ],
)
def test_kv_refusals(new, start, match):
    with pytest.raises(ValueError, match=match):
        write(Tensor.zeros([2, 5, 3]), new, start)


@pytest.mark.exhaustive
def test_importing_maxjax_does_not_import_pallas():
    program = "import sys, maxjax.custom; sys.exit('jax.experimental.pallas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
