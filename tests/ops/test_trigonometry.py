import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis.extra.numpy import array_shapes

from maxjax import functional as F
from maxjax.errors import DTypeError, ShapeError
from tests.drawing import assert_on_draws
from tests.support import Case, assert_named_dims, assert_refuses

pytestmark = pytest.mark.bulk

NAMES = [
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "acosh",
    "atanh",
]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
@assert_on_draws(
    ["int8", "int64", "float16", "float32", "float64"],
    shape=array_shapes(min_dims=0, min_side=0, max_side=4),
)
def test_trigonometry_matches_numpy(name, dtype, shape):
    x = np.asarray(np.random.default_rng(0).uniform(-3, 3, shape)).astype(dtype)
    with np.errstate(all="ignore"):
        want = np.asarray(getattr(np, name)(x.astype("float64")))
    return Case(getattr(F, name), [x], want.astype("float32" if "int" in dtype else dtype))


def test_named_dims():
    assert_named_dims(
        lambda y, x: F.atan2(F.sin(y), x),
        [["n", 1], ["m"]],
        [["n", "m"]],
        lambda y, x: np.atan2(np.sin(y), x),
        sizes=[{"n": 3, "m": 2}, {"n": 1, "m": 1}],
    )


def test_atan2_names_its_operands():
    assert_refuses(F.atan2, [np.ones(2), np.ones(3)], ShapeError, r"y \[2\] and x \[3\]")
    assert_refuses(F.atan2, [np.ones(2), np.ones(2, "complex64")], DTypeError, "x must be real")


@pytest.mark.parametrize("name", ["asin", "acos", "asinh", "acosh"])
def test_complex_slopes_are_right_in_every_quadrant(name):
    z, step, reference = np.array([2 + 1j, -2 + 1j, -2 - 1j, 2 - 1j]), 1e-6, getattr(np, name)
    _, slope = jax.jvp(getattr(F, name), (jnp.complex64(z),), (jnp.ones(4, "complex64"),))
    np.testing.assert_allclose(slope, (reference(z + step) - reference(z)) / step, rtol=1e-5)
