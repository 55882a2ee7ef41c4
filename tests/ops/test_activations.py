import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis.extra.numpy import array_shapes
from scipy import special

from maxjax import functional as F
from maxjax.errors import ArgumentError, ShapeError
from tests.drawing import assert_on_draws
from tests.support import Case, assert_matches, assert_named_dims, assert_refuses

pytestmark = pytest.mark.bulk

REFERENCES = {
    "leaky_relu": lambda x: np.where(x > 0, x, 0.01 * x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "sigmoid": special.expit,
    "log_sigmoid": special.log_expit,
    "softplus": lambda x: np.logaddexp(x, 0),
    "silu": lambda x: x * special.expit(x),
    "gelu": lambda x: x * special.ndtr(x),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "lisht": lambda x: x * np.tanh(x),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", REFERENCES)
@assert_on_draws(
    ["int8", "int64", "float16", "float32", "float64"],
    shape=array_shapes(min_dims=0, min_side=0, max_side=4),
)
def test_activations_match_scipy(name, dtype, shape):
    x = np.asarray(np.random.default_rng(0).uniform(-6, 6, shape)).astype(dtype)
    want = np.asarray(REFERENCES[name](x.astype("float64")))
    return Case(getattr(F, name), [x], want.astype("float32" if "int" in dtype else dtype))


def test_named_dims():
    assert_named_dims(
        lambda x, slope: F.gelu(F.leaky_relu(x, slope)),
        [["n", "c"], ["c"]],
        [["n", "c"]],
        lambda x, slope: REFERENCES["gelu"](np.where(x > 0, x, slope * x)),
        sizes=[{"n": 3, "c": 2}, {"n": 0, "c": 1}],
    )


def test_gelu_keeps_its_digits_in_the_negative_tail():
    x = np.array([-9.0, -7.0, -5.0, -3.0])
    tanh_form = x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3))
    assert_matches(
        lambda x: [F.gelu(x), F.gelu(x, "tanh")],
        [np.float32(x)],
        [np.float32(x * special.ndtr(x)), np.float32(tanh_form)],
        rtol=2e-5,
        atol=0,
    )


@pytest.mark.parametrize(
    ("function", "left", "right"),
    [
        (F.softplus, 0, 1),
        (F.log_sigmoid, 1, 0),
        (F.sigmoid, 0, 0),
        (F.mish, 0, 1),
        (F.lisht, -1, 1),
        (F.elu, 0, 1),
        (F.silu, 0, 1),
        (F.gelu, 0, 1),
        (lambda x: F.gelu(x, "tanh"), 0, 1),
        (lambda x: F.gelu(x, "quick"), 0, 1),
    ],
)
def test_slopes_are_finite_in_both_tails(function, left, right):
    x = jnp.array([-1e30, -200, 200, 1e30])
    forward = jax.jit(jax.vmap(jax.jacfwd(function)))(x)
    reverse = jax.jit(jax.vmap(jax.grad(function)))(x)
    np.testing.assert_allclose([forward, reverse], [[left, left, right, right]] * 2, atol=1e-6)


def test_slopes_at_zero():
    functions = [F.relu, F.elu, F.softplus, F.log_sigmoid]
    assert [jax.grad(f)(jnp.zeros(())) for f in functions] == pytest.approx([0, 1, 0.5, 0.5])


def test_nan_passes_through_relu():
    assert_matches(F.relu, [np.float32([np.nan, -np.inf])], np.float32([np.nan, 0]))


def test_a_fraction_at_zero_makes_the_step_of_integers_float32():
    x = np.int64([-1, 0, 1])
    assert_matches(lambda x: F.heaviside(x, 0.5), [x], np.float32([0, 0.5, 1]))


def test_default_parameters_keep_a_narrow_dtype():
    x = np.array([0, 64], jnp.bfloat16)
    assert_matches(lambda x: [F.leaky_relu(x), F.elu(x), F.silu(x)], [x], [x] * 3)


def test_refusals():
    assert_refuses(lambda x: F.gelu(x, True), [np.ones(2)], ArgumentError, "'tanh'.*got True")
    assert_refuses(F.elu, [np.ones(2), np.ones(3)], ShapeError, r"alpha \[3\]")
