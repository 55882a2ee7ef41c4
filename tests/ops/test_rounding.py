import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis.extra.numpy import array_shapes

from maxjax import functional as F
from maxjax.dtype import DType
from maxjax.errors import DTypeError
from tests.drawing import assert_on_draws, typed
from tests.support import Case, assert_matches, assert_named_dims, assert_refuses

pytestmark = pytest.mark.bulk


@pytest.mark.parametrize("name", ["floor", "ceil", "round", "trunc"])
@assert_on_draws(
    ["bool", "int16", jnp.bfloat16, "float32", "float64"],
    shape=array_shapes(min_dims=0, min_side=0, max_side=4),
)
def test_rounding_matches_numpy(name, dtype, shape):
    x = typed(np.random.default_rng(0).integers(-20, 20, shape) / 4, dtype)
    want = np.asarray(getattr(np, name)(x.astype("float64"))).astype(dtype)
    return Case(getattr(F, name), [x], want, rtol=0, atol=0)


def test_named_dims():
    assert_named_dims(
        lambda x: F.cast(F.floor(x), DType.int32),
        [["n", 2]],
        [["n", 2]],
        lambda x: np.floor(x).astype("int32"),
        sizes=[{"n": 3}, {"n": 0}],
    )


def test_cast_to_an_integer_truncates_and_saturates():
    x = np.float32([-1.9, 1.9, -300, 300, np.inf, np.nan])
    assert_matches(lambda x: F.cast(x, DType.int8), [x], np.int8([-1, 1, -128, 127, 127, 0]))


def test_cast_of_complex_numbers():
    x = np.complex64([0, 2j, 3 + 1j])
    assert_matches(
        lambda x: [F.cast(x, DType.bool), F.cast(x, DType.float32)], [x], [x != 0, x.real]
    )


def test_a_cast_there_and_back_rounds():
    assert_matches(
        lambda x: F.cast(F.cast(x, DType.bfloat16), DType.float32),
        [np.float32([1001])],
        np.float32([1000]),
    )


def test_a_python_float_is_cast_from_all_its_digits():
    assert F.cast(0.1, DType.float64).item() == 0.1


def test_cast_needs_a_dtype():
    assert_refuses(lambda x: F.cast(x, None), [np.ones(2)], DTypeError, "dtype")
