import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from maxjax import Tensor
from maxjax import functional as F
from maxjax.errors import DTypeError, ShapeError
from maxjax.graph import Dim
from tests.drawing import assert_on_draws, typed
from tests.support import Case, assert_matches, assert_named_dims, assert_refuses

pytestmark = pytest.mark.bulk


def selected(x, k, axis, largest):
    order = np.argsort(x.astype(float) * (-1 if largest else 1), axis, stable=True)
    indices = order.take(np.arange(k), axis)
    return [np.take_along_axis(x, indices, axis), indices]


@pytest.mark.exhaustive
@pytest.mark.parametrize("largest", [True, False], ids=["top_k", "bottom_k"])
@assert_on_draws(["bool", "uint8", "int64", jnp.bfloat16, "float32", "float64"], data=st.data())
def test_ordering_matches_a_stable_sort(largest, dtype, data):
    shape = data.draw(hnp.array_shapes(max_dims=3, max_side=5))
    x = typed(data.draw(hnp.arrays(np.int8, shape, elements=st.integers(-2, 2))), dtype)
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    k = data.draw(st.integers(0, shape[axis]))

    select = F.top_k if largest else F.bottom_k
    return Case(
        lambda x: [*select(x, k, axis), F.argsort(x, not largest, axis=axis)],
        [x],
        [*selected(x, k, axis, largest), selected(x, shape[axis], axis, largest)[1]],
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, np.float64])
def test_the_signs_of_nan_and_zero_do_not_matter(dtype):
    x = np.array([-0.0, -np.nan, np.inf, 0.0, np.nan, -0.0], dtype)
    up, down = np.array([0, 3, 5, 2, 1, 4]), np.array([1, 4, 2, 0, 3, 5])
    assert_matches(
        lambda x: [F.bottom_k(x, 6)[1], F.argsort(x), F.top_k(x, 6)[1], F.argsort(x, False)],
        [x],
        [up, up, down, down],
    )


def test_bottom_k_finds_the_lowest_integer():
    x = np.array([0, -128, 127, -1], np.int8)
    assert_matches(lambda x: F.bottom_k(x, 2), [x], [x[[1, 3]], np.array([1, 3])])


def test_gradient_reaches_only_the_selected_elements():
    gradient = jax.grad(lambda x: F.top_k(x, 2)[0].sum())(jnp.array([0.0, -1.0, 3.0, 0.0]))
    assert gradient.tolist() == [1, 0, 1, 0]


def test_listed_boundaries_are_rounded_like_x():
    x = np.array([0.1, 0.7], np.float32)
    assert_matches(
        lambda x: [F.searchsorted([0.1, 0.7], x, side=side) for side in ("left", "right")],
        [x],
        [np.array([0, 1]), np.array([1, 2])],
    )


def test_boundaries_may_lie_outside_the_dtype_of_x():
    x = Tensor(np.array([0, 255], np.uint8))
    assert F.searchsorted([-1, 100, 1000], x).tolist() == [1, 2]
    assert F.searchsorted([], x).tolist() == [0, 0]


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted_exports_with_any_number_of_boundaries(side):
    boundaries = np.array([-np.inf, 0, 1, 1, 2, 3, np.nan], np.float32)
    x = np.array([-np.inf, -1, -0.0, 1, 2.5, np.inf, np.nan], np.float32)
    unsized = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    exported = jax.export.export(jax.jit(lambda b: F.searchsorted(b, x, side=side)))(unsized)
    for count in (1, 4, 7):
        want = np.searchsorted(boundaries[:count], x, side)
        np.testing.assert_array_equal(exported.call(boundaries[:count]), want)


def test_refusals():
    assert_refuses(lambda x: F.bottom_k(x, -1), [np.ones(3)], ShapeError, "between 0 and 3")
    assert_refuses(F.argsort, [np.ones(3, np.complex64)], DTypeError, "x must be real")


def test_k_may_be_named_and_so_may_the_axis():
    assert_named_dims(
        lambda x, y: [*F.top_k(x, "k"), *F.bottom_k(x, 2), F.top_k(x, Dim("n") - 1)[0]],
        [["n"], ["k"]],
        [["k"], ["k"], [2], [2], [Dim("n") - 1]],
        lambda x, y: [*selected(x, len(y), 0, True), *selected(x, 2, 0, False), np.sort(x)[:0:-1]],
        sizes=[{"n": 5, "k": 3}, {"n": 2, "k": 1}],
    )


def test_sorting_and_searching_with_named_dims():
    assert_named_dims(
        lambda x, y: [F.argsort(x), F.searchsorted(F.bottom_k(x, "n")[0], y)],
        [["n"], ["m"]],
        [["n"], ["m"]],
        lambda x, y: [np.argsort(x, stable=True), np.searchsorted(np.sort(x), y)],
        sizes=[{"n": 5, "m": 3}, {"n": 1, "m": 1}],
    )
