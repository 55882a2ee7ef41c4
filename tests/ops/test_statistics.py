import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from scipy.special import logsumexp

from maxjax import Tensor
from maxjax import functional as F
from maxjax.errors import DTypeError
from tests.drawing import assert_on_draws, typed
from tests.support import Case, assert_matches, assert_named_dims, assert_refuses

pytestmark = pytest.mark.bulk

REFERENCES = {
    "logsumexp": logsumexp,
    "var": np.var,
    "std": np.std,
    "vector_norm": lambda x, axis: np.linalg.vector_norm(x, axis=axis),
    "zero_fraction": lambda x, axis: np.mean(x == 0, axis),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", REFERENCES)
@assert_on_draws(["int32", "float16", "float32", "float64"], data=st.data())
def test_statistics_match_numpy(name, dtype, data):
    shape = data.draw(hnp.array_shapes(max_dims=3, max_side=4))
    x = typed(data.draw(hnp.arrays(np.int8, shape, elements=st.integers(-9, 9))), dtype)
    axis = data.draw(st.none() | hnp.valid_tuple_axes(x.ndim, min_size=1))

    keeps_dtype = dtype != "int32" and name != "zero_fraction"
    want = np.asarray(
        REFERENCES[name](x.astype(np.float64), axis), dtype if keeps_dtype else "float32"
    )
    return Case(lambda x: getattr(F, name)(x, axis, keepdims=False), [x], want)


def test_variance_without_degrees_of_freedom():
    x = np.array([[1, 3], [2, 2]], np.float32)
    want = np.array([[np.inf], [np.nan]], np.float32)
    assert_matches(lambda x: [F.var(x, ddof=2), F.std(x, ddof=3)], [x], [want, want])


def test_variance_of_large_integers():
    assert F.var(Tensor(np.array([10**12, 10**12 + 2]))).tolist() == [1.0]


def test_norms_of_high_order_do_not_overflow():
    x = np.array([[3e9, -4e9], [3e-9, 4e-9], [0, 0], [np.inf, 1], [0, 2]], np.float32)
    with np.errstate(divide="ignore"):
        want = [np.linalg.norm(x.astype(float), p, 1, True).astype(np.float32) for p in (9, -9)]
    assert_matches(lambda x: [F.vector_norm(x, ord=p) for p in (9, -9)], [x], want, atol=0)


@pytest.mark.parametrize("order", [0.5, 1, 2, 3, np.inf])
def test_gradient_of_a_norm_is_zero_at_zeros(order):
    x = jnp.array([[0.0, 0.0], [0.0, -2.0]])

    def total(x):
        return F.vector_norm(x, ord=order).sum()

    for derive in (jax.grad, jax.jacfwd):
        np.testing.assert_allclose(jax.jit(derive(total))(x), [[0, 0], [0, -1]], rtol=1e-6)


def test_gradient_of_std_is_zero_for_a_constant():
    assert jax.grad(lambda x: F.std(x).sum())(jnp.full(4, 2.0)).tolist() == [0] * 4


def test_gradient_of_logsumexp_with_a_mask():
    x = jnp.array([1000.0, -jnp.inf, 1000.0])
    assert jax.grad(lambda x: F.logsumexp(x).sum())(x).tolist() == [0.5, 0, 0.5]


def test_variance_refuses_complex_numbers():
    assert_refuses(F.std, [np.ones(2, np.complex64)], DTypeError, "std: x must be real")


def test_named_dims():
    assert_named_dims(
        lambda x: [getattr(F, name)(x, 0, keepdims=False) for name in REFERENCES],
        [["n", "m"]],
        [["m"]] * len(REFERENCES),
        lambda x: [reference(x, 0).astype(np.float32) for reference in REFERENCES.values()],
        sizes=[{"n": 3, "m": 2}, {"n": 1, "m": 1}],
    )
