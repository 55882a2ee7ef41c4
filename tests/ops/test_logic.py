import numpy as np
import pytest
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from maxjax import functional as F
from maxjax.errors import DTypeError
from tests.drawing import assert_on_draws
from tests.support import Case, assert_matches, assert_named_dims, assert_refuses

pytestmark = pytest.mark.bulk


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["logical_and", "logical_or", "logical_xor"])
@assert_on_draws(
    ["bool", "int8", "float32"],
    shapes=mutually_broadcastable_shapes(num_shapes=3, min_side=0, max_side=3),
)
def test_logic_matches_numpy(name, dtype, shapes):
    rng = np.random.default_rng(0)
    a, b, x = (np.asarray(rng.random(shape) < 0.5) for shape in shapes.input_shapes)
    x = x.astype(dtype)

    def choose(library, a, b, x):
        return library.where(getattr(library, name)(a, b), x, library.logical_not(b))

    return Case(lambda *operands: choose(F, *operands), [a, b, x], choose(np, a, b, x))


def test_named_dims():
    assert_named_dims(
        lambda a, b: F.where(F.logical_not(F.less(a, 0)), b, 2.0),
        [["n", 1], ["m"]],
        [["n", "m"]],
        lambda a, b: np.where(a >= 0, b, 2.0),
        sizes=[{"n": 3, "m": 2}, {"n": 1, "m": 0}],
    )


def test_where_between_two_scalars():
    mask = np.array([True, False])
    assert_matches(lambda m: F.where(m, 0, -np.inf), [mask], np.float32([0, -np.inf]))


def test_a_number_is_not_a_bool():
    assert_refuses(lambda m: F.logical_and(m, 1), [np.ones(2, bool)], DTypeError, "rhs must be")
