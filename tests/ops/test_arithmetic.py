import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from maxjax import functional as F
from maxjax.errors import ArgumentError, DTypeError, ShapeError
from tests.drawing import assert_on_draws, typed
from tests.support import Case, assert_matches, assert_named_dims, assert_refuses

pytestmark = pytest.mark.bulk

BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floor_div": np.floor_divide,
    "mod": np.mod,
    "trunc_div": lambda a, b: (a - np.fmod(a, b)) // b,
    "fmod": np.fmod,
    "squared_difference": lambda a, b: (a - b) * (a - b),
    "elementwise_max": np.maximum,
    "elementwise_min": np.minimum,
}
LEFT, RIGHT = np.array([False, False, True, True]), np.array([False, True, False, True])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", BINARY)
@assert_on_draws(
    [("int8", "int32"), ("uint8", "int16"), ("float16", "float32"), ("float64", "int64")],
    shapes=mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3),
    order=st.permutations([0, 1]),
)
def test_binary_ops_match_numpy(name, dtype, shapes, order):
    rng = np.random.default_rng(0)
    lhs, rhs = (
        typed(rng.choice([-9, -4, -1, 2, 3, 7], shape), dtype[i])
        for shape, i in zip(shapes.input_shapes, order, strict=True)
    )
    return Case(getattr(F, name), [lhs, rhs], np.asarray(BINARY[name](lhs, rhs)))


def test_named_dims_broadcast():
    assert_named_dims(
        lambda a, b: F.clamp(F.pow(F.div(a, F.add_n([b, b])), 2), 0.25, F.abs(b)),
        [["n", 1], ["m"]],
        [["n", "m"]],
        lambda a, b: np.maximum(np.minimum((a / (b + b)) ** 2, np.abs(b)), np.float32(0.25)),
        sizes=[{"n": 3, "m": 2}, {"n": 1, "m": 0}],
    )


def test_bools_count_as_0_and_1_and_stay_bool():
    assert_matches(
        lambda a, b: [F.add(a, b), F.add_n([a, b]), F.mul(a, b), F.pow(a, b), F.square(a)],
        [LEFT, RIGHT],
        [LEFT | RIGHT, LEFT | RIGHT, LEFT & RIGHT, LEFT | ~RIGHT, LEFT],
    )


@pytest.mark.parametrize(
    ("call", "arrays", "error", "match"),
    [
        (F.sub, [LEFT, RIGHT], DTypeError, "logical_xor"),
        (F.negate, [LEFT], DTypeError, "logical_not"),
        (F.mod, [np.ones(2, "complex64")] * 2, DTypeError, "lhs must be real"),
        (F.clamp, [np.ones(2), np.ones(1), np.ones(3)], ShapeError, r"upper_bound \[3\]"),
        (F.pow, [np.ones(2), np.ones(3)], ShapeError, r"pow: lhs \[2\] and rhs \[3\]"),
        (lambda *x: F.add_n(x), [np.ones(2), np.ones(1)], ShapeError, r"item 1 is \[1\]"),
        (lambda _: F.add_n([]), [np.ones(2)], ArgumentError, "at least one"),
    ],
)
def test_refusals(call, arrays, error, match):
    assert_refuses(call, arrays, error, match)


def test_dividing_by_a_scalar_is_correctly_rounded():
    counts = np.arange(1, 200, dtype="float32")
    assert_matches(lambda x: F.div(x, 41), [counts * 41], counts, rtol=0, atol=0)


def test_the_dtype_of_a_quotient_of_integers():
    x = np.array([3, 100], "int8")
    assert_matches(
        lambda x: [F.div(x, 1000), F.div(x, 2.0)], [x], [x / 1000, (x / 2).astype("float32")]
    )


def test_float_quotients_pair_with_their_remainders():
    lhs, rhs = np.float32([1, -1, 5, np.inf]), np.float32([0.1, 0.1, np.inf, 2])
    assert_matches(F.trunc_div, [lhs, rhs], np.float32([9, -9, 0, np.inf]))


def test_add_n_accumulates_narrow_floats_in_float32():
    big, one = np.array([256], jnp.bfloat16), np.array([1], jnp.bfloat16)
    want = np.array([260], jnp.bfloat16)
    assert_matches(lambda a, b: F.add_n([a, b, b, b, b]), [big, one], want, rtol=0, atol=0)


def test_a_scalar_exponent_follows_the_rules_for_scalars():
    x = np.array([-2, -1, 1, 2], "int32")
    assert_matches(
        lambda x: [F.pow(x, n) for n in (np.int64(2), 2.0, -3, -11, 11, -1.0)],
        [x],
        [x**2, np.float32(x**2), *np.int32([[0, -1, 1, 0]] * 2), x**11, np.float32(1 / x)],
    )


def test_large_integer_exponents():
    base, exponent = np.int64([0, 1, -1, -1, 2, 0]), np.int64([64, 999, 64, 65, 62, 0])
    assert_matches(F.pow, [base, exponent], base**exponent)


def test_pow_has_finite_slopes_at_a_zero_base():
    slopes = jax.vmap(jax.grad(F.pow, (0, 1)))(jnp.zeros(4), jnp.array([0.0, 1.0, 2.0, 2.5]))
    np.testing.assert_array_equal(slopes, [[0, 1, 0, 0], [0, 0, 0, 0]])
    assert [jax.grad(F.pow)(jnp.zeros(()), n) for n in (0, 1, 2.5)] == [0, 1, 0]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_power_of_one_half_is_not_quite_a_square_root(dtype):
    x = np.array([2, 9, -1, -0.0, np.inf, -np.inf, np.nan], dtype)
    want = np.array([2**0.5, 3, np.nan, 0, np.inf, np.inf, np.nan], dtype)
    assert_matches(lambda x: [F.pow(x, 0.5), 1 / F.pow(x[3:4], 0.5)], [x], [want, want[4:5]])


def test_pow_has_a_slope_at_a_negative_base():
    assert jax.jvp(lambda x: F.pow(x, 10), (jnp.float32(-2),), (jnp.float32(1),))[1] == -5120


def test_complex_sign_turns_with_its_operand():
    _, slope = jax.jvp(F.sign, (jnp.complex64(2),), (jnp.complex64(1j),))
    assert slope == 0.5j
