import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis.extra.numpy import array_shapes
from scipy import special

from maxjax import functional as F
from tests.drawing import assert_on_draws
from tests.support import Case, assert_matches, assert_named_dims

pytestmark = pytest.mark.bulk

REFERENCES = {
    "erf": special.erf,
    "erfc": special.erfc,
    "lgamma": special.gammaln,
    "digamma": special.digamma,
}
PRECISE = {"rtol": 1e-11, "atol": 0}


def grid(*axes):
    return [np.float64(axis).ravel() for axis in np.meshgrid(*axes)]


def slopes(function, *operands):
    """Returns every partial derivative at each point, in float64."""
    with jax.enable_x64(True):
        gradient = jax.vmap(jax.grad(function, tuple(range(len(operands)))))
        return np.array(jax.jit(gradient)(*operands))


def differences(reference, *operands):
    points, step = np.array(operands), 1e-6
    return np.array(
        [
            (reference(*(points + shift)) - reference(*(points - shift))) / (2 * step)
            for shift in step * np.eye(len(points))[..., None]
        ]
    )


@pytest.mark.parametrize("name", REFERENCES)
@assert_on_draws(
    ["int64", "float16", "float32", "float64"],
    shape=array_shapes(min_dims=0, min_side=0, max_side=4),
)
def test_special_functions_match_scipy(name, dtype, shape):
    x = np.asarray(np.random.default_rng(0).uniform(3, 8, shape)).astype(dtype)
    want = np.asarray(REFERENCES[name](x.astype("float64")))
    return Case(getattr(F, name), [x], want.astype("float32" if "int" in dtype else dtype))


def test_named_dims():
    assert_named_dims(
        lambda x, q: F.igamma(F.zeta(F.add(F.abs(x), 2), 1), F.abs(q)),
        [["n", 1], ["m"]],
        [["n", "m"]],
        lambda x, q: special.gammainc(special.zeta(np.abs(x) + 2, 1), np.abs(q)),
        sizes=[{"n": 3, "m": 2}],
    )


def test_zeta_over_its_domain():
    above = grid([1.001, 1.5, 2, 7.3, 15, 40, 100], [0.01, 0.5, 1, 3, 30, 500])
    below = grid([2, 3, 8], [-0.25, -8.7, -20.4, -300.1])
    x, q = np.concatenate([above, below], axis=1)
    assert_matches(F.zeta, [x, q], special.zeta(x, q), **PRECISE)


def test_zeta_of_a_huge_order_is_its_first_term():
    x, q = np.float32([1e4, 1e4, 1e30]), np.float32([1, 2, 1])
    assert_matches(F.zeta, [x, q], np.float32([1, 0, 1]))


def test_polygamma_on_both_sides_of_zero():
    n, x = grid([0, 1, 2, 5, 20], [-20.4, -0.3, 0.1, 2, 100])
    assert_matches(F.polygamma, [n, x], special.polygamma(n.astype(int), x), **PRECISE)


def test_the_slope_of_polygamma_is_the_next_one():
    n, x = grid([0, 1, 2], [-20.4, 0.5, 1, 7])
    want = [np.zeros_like(n), special.polygamma(n.astype(int) + 1, x)]
    np.testing.assert_allclose(slopes(F.polygamma, n, x), want, rtol=1e-10)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("function", "reference", "operands"),
    [
        (F.zeta, special.zeta, grid([1.5, 2, 9], [0.5, 1, 20])),
        (F.igamma, special.gammainc, grid([0.5, 1, 30], [0.1, 1, 28])),
        (F.igammac, special.gammaincc, grid([0.5, 1, 30], [0.1, 1, 28])),
        (F.betainc, special.betainc, grid([0.5, 1, 3, 400], [0.5, 1, 2, 400], [0.05, 0.5, 0.9])),
    ],
)
def test_slopes_by_every_operand(function, reference, operands):
    want = differences(reference, *operands)
    np.testing.assert_allclose(slopes(function, *operands), want, rtol=1e-6, atol=1e-8)


def test_slopes_at_the_ends_of_the_domain():
    gamma = slopes(F.igamma, np.array([1.0, 2.0, 2.0]), np.array([0, 0, np.inf]))
    np.testing.assert_allclose(gamma, [[0, 0, 0], [1, 0, 0]])
    beta = slopes(F.betainc, np.array([1.0, 2.0]), np.array([3.0, 1.0]), np.array([0.0, 1.0]))
    np.testing.assert_allclose(beta, [[0, 0], [0, 0], [3, 2]])


def test_an_infinite_slope_by_one_operand_does_not_spoil_another():
    assert jax.jacfwd(lambda a: F.igamma(a, 0.0))(jnp.float32(0.5)) == 0
