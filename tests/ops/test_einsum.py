import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import functional as F
from tests.support import Case, assert_all_match, assert_refuses

pytestmark = pytest.mark.bulk

rng = np.random.default_rng(0)

EQUATIONS = {
    "ij,jk->ik": [(2, 3), (3, 4)],
    " b a , A b ": [(2, 3), (4, 2)],
    "ii": [(3, 3)],
    "iji->ji": [(3, 2, 3)],
    "...ij,...j": [(2, 1, 4, 3), (5, 3)],
    "i...,i->...": [(3, 2, 2), (3,)],
    "ij,ij->i": [(2, 1), (2, 3)],
    "ij,jk,kl->li": [(2, 3), (3, 4), (4, 2)],
    ",i": [(), (3,)],
    "ij,jk": [(2, 0), (0, 3)],
}


def case(equation, *arrays, want=None):
    want = np.einsum(equation, *arrays) if want is None else want
    return Case(lambda *xs: F.einsum(equation, *xs), arrays, want, name=equation)


def test_equations_mean_what_they_do_in_numpy():
    assert_all_match(
        [
            case(equation, *(np.float32(rng.integers(-4, 5, shape)) for shape in shapes))
            for equation, shapes in EQUATIONS.items()
        ]
    )


def test_dtypes_and_special_values():
    x, ones = rng.integers(-4, 5, (3, 3)), np.ones(1000, jnp.bfloat16)
    assert_all_match(
        [
            *(case("ij,kj->k", y, y) for y in (x.astype("i1"), x > 2, np.complex64(x + 1j), x / 3)),
            case("i,i", ones, ones, want=np.array(1000, jnp.bfloat16)),
            case("i->", ones, want=np.array(1000, jnp.bfloat16)),
            case("ii->i", np.float32([[1, np.nan], [np.inf, 2]])),
            case("i,i", np.int8([1, 2]), np.float32([0.5, 2])),
            Case(lambda x: F.einsum("ij,jk", [x, x]), [x], x @ x),
        ]
    )


@pytest.mark.parametrize(
    ("equation", "match"),
    [
        ("ij", "is for 1 operands, got 2"),
        ("i1,ij", "with letters"),
        ("ij,ij->k", "which no operand has"),
        ("ij,ij->ii", "repeats 'i'"),
        ("i,ij", "does not label the axes of operand 0"),
        ("ij,jk", "labelled 'j' must have one size, got 3 and 2"),
        ("ii,jk", "labelled 'i' must have one size, got 2 and 3"),
    ],
)
def test_bad_equations(equation, match):
    assert_refuses(lambda x: F.einsum(equation, x, x), [np.ones((2, 3), "f4")], ValueError, match)
