import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis.extra.numpy import array_shapes

from maxjax import functional as F
from tests.drawing import assert_on_draws
from tests.support import Case, assert_matches, assert_named_dims

pytestmark = pytest.mark.bulk

REFERENCES = {
    **{
        name: getattr(np, name)
        for name in ["exp", "expm1", "exp2", "log", "log1p", "log2", "log10", "sqrt"]
    },
    "exp10": lambda x: 10**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", REFERENCES)
@assert_on_draws(
    ["uint8", "int64", "float16", "float32", "float64", "complex64"],
    shape=array_shapes(min_dims=0, min_side=0, max_side=4),
)
def test_exponentials_match_numpy(name, dtype, shape):
    x = np.asarray(np.random.default_rng(0).uniform(1, 4, shape)).astype(dtype)
    want = np.asarray(REFERENCES[name](x.astype(np.result_type(x, "float64"))))
    return Case(getattr(F, name), [x], want.astype("float32" if "int" in dtype else dtype))


def test_named_dims():
    assert_named_dims(
        lambda x: F.log2(F.exp(x)),
        [["n", 2]],
        [["n", 2]],
        lambda x: np.log2(np.exp(x)),
        sizes=[{"n": 3}, {"n": 0}],
    )


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 126), ("float64", 1022)])
def test_powers_of_2_are_exact(dtype, limit):
    n = np.arange(-limit, limit + 2).astype(dtype)
    powers = np.ldexp(np.ones_like(n), n.astype(int))
    assert_matches(lambda n, x: [F.exp2(n), F.log2(x)], [n, powers], [powers, n], rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 37), ("float64", 307)])
def test_the_logarithm_of_a_power_of_10_is_whole(dtype, limit):
    n = np.arange(-limit, limit + 2)
    powers = np.array([float(f"1e{k}") for k in n], dtype)
    assert_matches(F.log10, [powers], n.astype(dtype), rtol=0, atol=0)


def test_logarithms_keep_their_slope_at_whole_powers():
    assert jax.grad(F.log2)(jnp.float32(8)) == pytest.approx(1 / (8 * np.log(2)))
    assert jax.grad(F.log10)(jnp.float32(1)) == pytest.approx(1 / np.log(10))
