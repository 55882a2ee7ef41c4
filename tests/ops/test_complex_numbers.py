import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from maxjax import functional as F
from maxjax.errors import DTypeError, ShapeError
from maxjax.graph import Dim
from tests.drawing import assert_on_draws, typed
from tests.support import Case, assert_matches, assert_named_dims, assert_refuses

pytestmark = pytest.mark.bulk


def product(lhs, rhs):
    z = (lhs[..., 0] + 1j * lhs[..., 1]) * (rhs[..., 0] + 1j * rhs[..., 1])
    return np.stack([z.real, z.imag], axis=-1).astype(lhs.dtype)


@assert_on_draws(
    ["float16", "float32", "float64", "int64"],
    kept=2,
    shapes=mutually_broadcastable_shapes(num_shapes=2, max_dims=2, min_side=0, max_side=3),
)
def test_products_agree_with_numpy(dtype, shapes):
    rng = np.random.default_rng(0)
    lhs, rhs = (typed(rng.integers(-9, 9, (*shape, 2)), dtype) for shape in shapes.input_shapes)
    return Case(F.complex_mul, [lhs, rhs], product(lhs, rhs))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int64])
def test_parts_without_a_complex_dtype_give_complex64(dtype):
    want = np.array([1 - 3j, 2 - 3j], np.complex64)
    assert_matches(lambda x: F.conj(F.complex(x, 3)), [np.array([1, 2], dtype)], want)


@pytest.mark.parametrize("dtype", ["complex64", "complex128", "float32"])
def test_parts_and_angles(dtype):
    z = np.array([1 + 2j, -3 + 0j, -1 - 1j, 0])
    z = (z if "complex" in dtype else z.real).astype(dtype)
    assert_matches(lambda z: [F.real(z), F.imag(z), F.angle(z)], [z], [z.real, z.imag, np.angle(z)])


def test_float16_products_do_not_overflow_before_they_cancel():
    z = jnp.array([300, 300], jnp.float16)
    assert F.complex_mul(z, z)[0] == 0


def test_named_dims():
    assert_named_dims(
        lambda x, y: F.complex_mul(F.as_interleaved_complex(x), y),
        [["b", "n"], [2]],
        [["b", Dim("n") // 2, 2]],
        lambda x, y: product(x.reshape(len(x), -1, 2), y),
        sizes=[{"b": 3, "n": 6}, {"b": 1, "n": 2}],
    )


@pytest.mark.parametrize(
    ("call", "x", "error", "message"),
    [
        (F.as_interleaved_complex, np.ones(()), ShapeError, "rank 1 or more"),
        (F.as_interleaved_complex, np.ones(2, np.complex64), DTypeError, "x must be real"),
        (lambda x: F.complex_mul(x, x), np.ones(4), ShapeError, r"as_interleaved_complex\(lhs\)"),
        (lambda x: F.complex_mul(x, x), np.ones(2, bool), DTypeError, "must be numbers"),
        (lambda x: F.complex(x, x[:2]), np.ones(3), ShapeError, "do not broadcast"),
    ],
)
def test_says_what_is_wrong(call, x, error, message):
    assert_refuses(call, [x], error, message)
