import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from maxjax import Tensor
from maxjax import functional as F
from maxjax.errors import MaxjaxError
from tests.drawing import assert_on_draws, typed
from tests.support import Case, assert_matches, assert_named_dims, assert_refuses

pytestmark = pytest.mark.bulk


def scan(ufunc, x, axis, exclusive, reverse):
    x = np.moveaxis(x, axis, 0)
    result = np.empty_like(x)
    for i in range(len(x)):
        covered = x[i + exclusive :] if reverse else x[: i + 1 - exclusive]
        result[i] = ufunc.reduce(covered, dtype=x.dtype)
    return np.moveaxis(result, 0, axis)


@pytest.mark.parametrize("name", ["cumsum", "cumprod"])
@assert_on_draws(["uint8", "int32", "float16", "float32", "float64", "complex64"], data=st.data())
def test_scans_match_numpy(name, dtype, data):
    call, ufunc = getattr(F, name), {"cumsum": np.add, "cumprod": np.multiply}[name]
    shape = data.draw(hnp.array_shapes(max_dims=3, min_side=0, max_side=4))
    x = typed(data.draw(hnp.arrays(np.int8, shape, elements=st.integers(-3, 3))), dtype)
    options = data.draw(st.tuples(st.integers(-x.ndim, x.ndim - 1), st.booleans(), st.booleans()))
    return Case(lambda x: call(x, *options), [x], scan(ufunc, x, *options))


on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU adds up in float32")


@on_a_cpu
def test_float32_stays_accurate_on_a_long_axis():
    x = np.full(1_000_000, 0.1, np.float32)
    want = np.cumsum(x, dtype=np.float64)
    np.testing.assert_array_equal(F.cumsum(Tensor(x)), want.astype(np.float32))
    np.testing.assert_allclose(F.cumsum(jnp.asarray(x)), want, rtol=1e-6)


@on_a_cpu
def test_float32_keeps_small_terms_between_large_ones():
    assert F.cumsum(Tensor(np.array([1e8, 1, -1e8], np.float32))).tolist()[-1] == 1


def test_bfloat16_accumulates_in_float32():
    want = np.arange(1, 1001).astype(jnp.bfloat16)
    np.testing.assert_array_equal(F.cumsum(jnp.ones(1000, jnp.bfloat16)), want)


def test_bools_are_counted():
    assert_matches(F.cumsum, [np.array([True, False, True])], np.array([1, 1, 2]))


def test_gradient_of_cumprod_with_a_zero():
    # The total is a + ab + abc.
    assert jax.grad(lambda x: F.cumprod(x).sum())(jnp.array([2.0, 0.0, 3.0])).tolist() == [1, 8, 0]


def test_axis_is_required():
    assert_refuses(lambda x: F.cumsum(x, None), [np.ones(2, np.float32)], MaxjaxError, "axis")


def test_named_dims():
    assert_named_dims(
        lambda x: [F.cumsum(x, 0, exclusive=True), F.cumprod(x, 0, reverse=True)],
        [["n", 2]],
        [["n", 2], ["n", 2]],
        lambda x: [scan(np.add, x, 0, True, False), scan(np.multiply, x, 0, False, True)],
        sizes=[{"n": 3}, {"n": 1}],
    )
