import operator

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from maxjax import functional as F
from maxjax.errors import DTypeError, ShapeError
from tests.drawing import assert_on_draws, typed
from tests.support import Case, assert_matches, assert_named_dims, assert_refuses

pytestmark = pytest.mark.bulk

RELATIONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "less": operator.lt,
    "less_equal": operator.le,
}
DTYPES = ["bool", "uint8", "int8", "int64", "float16", "float64"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", RELATIONS)
@assert_on_draws(
    DTYPES,
    other=st.sampled_from(DTYPES),
    shapes=mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3),
)
def test_comparisons_match_numpy(name, dtype, other, shapes):
    rng = np.random.default_rng(0)
    lhs, rhs = map(
        typed, [rng.integers(-2, 3, shape) for shape in shapes.input_shapes], [dtype, other]
    )
    return Case(getattr(F, name), [lhs, rhs], np.asarray(RELATIONS[name](lhs, rhs)))


def test_named_dims():
    assert_named_dims(
        lambda a, b: F.not_equal(F.less(a, b), F.approx_equal(a, b, 0.5)),
        [["n", 1], ["m"]],
        [["n", "m"]],
        lambda a, b: (a < b) != (np.abs(a - b) <= 0.5),
        sizes=[{"n": 3, "m": 2}, {"n": 1, "m": 0}],
    )


def test_signed_and_unsigned_integers_compare_exactly():
    unsigned, signed = [2**64 - 1, 2**62 + 1, 2**62, 0], [-1, 2**62, 2**62, 1]
    assert_matches(
        lambda a, b: [F.equal(a, b), F.greater(a, b), F.less_equal(b, a)],
        [np.uint64(unsigned), np.int64(signed)],
        list(np.bool_([[0, 0, 1, 0], [1, 1, 0, 0], [1, 1, 1, 0]])),
    )


def test_a_scalar_may_lie_outside_the_dtype():
    assert_matches(
        lambda x: [F.less(x, 256), F.equal(x, -1)],
        [np.uint8([0, 255])],
        [np.ones(2, bool), np.zeros(2, bool)],
    )


def test_approx_equal_does_not_wrap_around():
    lhs, rhs = np.int64([-(2**63), 2**62 + 2, 5]), np.int64([2**63 - 1, 2**62, 6])
    assert_matches(lambda a, b: F.approx_equal(a, b, 1), [lhs, rhs], np.bool_([0, 0, 1]))


def test_the_tolerance_is_rounded_as_the_operands_are():
    x = np.float32([0.1, 0.2])
    assert_matches(lambda x: F.approx_equal(x, 0, 0.1), [x], np.bool_([1, 0]))


def test_integers_are_finite():
    assert_matches(
        lambda x: [F.is_nan(x), F.is_inf(x), F.is_finite(x)],
        [np.int32([2**31 - 1])],
        list(np.bool_([[0], [0], [1]])),
    )


@pytest.mark.parametrize(
    ("call", "arrays", "error", "match"),
    [
        (F.greater, [np.ones(2), np.ones(2, "complex64")], DTypeError, "rhs must be real"),
        (F.approx_equal, [np.ones(2), np.ones(2), np.ones(3)], ShapeError, r"tolerance \[3\]"),
    ],
)
def test_refusals(call, arrays, error, match):
    assert_refuses(call, arrays, error, match)
