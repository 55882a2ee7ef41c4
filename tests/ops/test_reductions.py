import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from maxjax import Tensor
from maxjax import functional as F
from maxjax.errors import DTypeError, OutOfRangeError, ShapeError
from maxjax.graph import Dim
from tests.drawing import assert_on_draws, typed
from tests.support import Case, assert_matches, assert_named_dims, assert_refuses

pytestmark = pytest.mark.bulk

REFERENCES = {
    "sum": lambda x, axis: x.sum(axis, dtype=x.dtype),
    "prod": lambda x, axis: x.prod(axis, dtype=x.dtype),
    "mean": lambda x, axis: x.mean(axis, dtype=np.float64).astype(x.dtype),
    "max": np.max,
    "min": np.min,
    "all": np.all,
    "any": np.any,
    "count_nonzero": lambda x, axis: np.sum(x != 0, axis, dtype=np.int64),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", REFERENCES)
@assert_on_draws(["int8", "uint16", "int32", "float32", "float64"], data=st.data())
def test_reductions_match_numpy(name, dtype, data):
    shape = data.draw(hnp.array_shapes(min_dims=0, max_dims=3, max_side=3))
    x = typed(data.draw(hnp.arrays(np.int8, shape, elements=st.integers(-3, 3))), dtype)
    axis = data.draw(st.none() | hnp.valid_tuple_axes(x.ndim))
    keepdims = data.draw(st.booleans())

    want = np.asarray(REFERENCES[name](x, axis))
    if keepdims:
        want = np.expand_dims(want, 0 if axis is None else axis)
    return Case(lambda x: getattr(F, name)(x, axis=axis, keepdims=keepdims), [x], want)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32, np.int64, np.uint64])
def test_integer_mean_is_exact_at_the_ends_of_the_range(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[high, high, high - 1], [low, low, low + 1], [low, high, 0], [high, high, high]]
    want = [[abs(sum(row)) // 3 * (-1 if sum(row) < 0 else 1)] for row in rows]
    assert_matches(F.mean, [np.array(rows, dtype)], np.array(want, dtype))


def test_integer_mean_of_a_long_axis_needs_no_64_bit_types():
    x = np.random.default_rng(0).integers(2**30, 2**31, 300_000, np.int32)
    assert F.mean(jnp.asarray(x)).tolist() == [int(x.sum(dtype=np.int64)) // x.size]


def test_mean_divides_exactly():
    assert F.mean(jnp.ones((2, 41))).tolist() == [[1.0], [1.0]]


def test_16_bit_floats_accumulate_in_float32():
    x = np.full(4096, 32, np.float16)
    assert_matches(F.mean, [x], np.array([32], np.float16))
    assert F.sum(jnp.ones(4096, jnp.bfloat16)).tolist() == [4096]


def test_bools_are_counted():
    mask = np.array([True, True, False, True])
    want = [np.array([3]), np.array([0.75], np.float32), np.array([True]), np.array([2])]
    assert_matches(lambda m: [F.sum(m), F.mean(m), F.max(m), F.argmin(m)], [mask], want)


def test_an_empty_axis_gives_the_identity():
    want = [np.full((2, 1), value, np.float32) for value in (0, 1, np.nan)]
    assert_matches(lambda x: [F.sum(x), F.prod(x), F.mean(x)], [np.ones((2, 0), np.float32)], want)


def test_nan_is_the_extreme_in_both_directions():
    x = np.array([1, np.nan, 5, np.nan], np.float32)
    want = [x[1:2], x[1:2], np.array([1]), np.array([1])]
    assert_matches(lambda x: [F.max(x), F.min(x), F.argmax(x), F.argmin(x)], [x], want)


def test_argmax_flattens_scattered_axes_in_ascending_order():
    x = np.random.default_rng(1).permutation(24).reshape(2, 3, 4).astype(np.float32)
    want = x.transpose(1, 0, 2).reshape(3, 8).argmax(1).reshape(1, 3, 1)
    assert_matches(lambda x: F.argmax(x, (-1, 0)), [x], want)


def test_axes_may_be_a_list_of_numpy_integers():
    assert F.sum(Tensor(np.ones((2, 3), np.int32)), [np.int64(0), 1]).tolist() == [[6]]


@pytest.mark.parametrize(
    ("call", "x", "error", "match"),
    [
        (F.max, np.ones((2, 0), np.float32), ShapeError, "max: x has no elements"),
        (F.argmin, np.ones((2, 0), np.float32), ShapeError, "argmin: x has no elements"),
        (F.min, np.ones(2, np.complex64), DTypeError, "min: x must be real"),
        (F.sum, np.ones((), np.float32), OutOfRangeError, "Pass axis=None"),
        (lambda x: F.sum_to_shape(x, [-1]), np.ones(4, np.float32), ShapeError, "negative"),
        (lambda x: F.sum_to_shape(x, [0]), np.ones(4, np.float32), ShapeError, "multiple of 0"),
    ],
)
def test_refusals(call, x, error, match):
    assert_refuses(call, [x], error, match)


def test_gradient_of_prod_with_zeros():
    x = jnp.array([[2.0, 0.0, 3.0], [0.0, 0.0, 3.0]])
    assert jax.grad(lambda x: F.prod(x).sum())(x).tolist() == [[0, 6, 0], [0, 0, 0]]


def test_named_dims():
    def reference(x):
        flat_index = x.reshape(math.prod(x.shape[:2]), 2).argmax(0)
        return [x.sum(1, keepdims=True), x.mean().reshape(1), x.max(0), flat_index]

    assert_named_dims(
        lambda x: [
            F.sum(x, 1),
            F.mean(x, None),
            F.max(x, axis=0, keepdims=False),
            F.argmax(x, (0, 1), keepdims=False),
        ],
        [["n", "m", 2]],
        [["n", 1, 2], [1], ["m", 2], [2]],
        reference,
        sizes=[{"n": 3, "m": 2}, {"n": 1, "m": 1}],
    )


def test_sum_to_shape_with_named_dims():
    assert_named_dims(
        lambda x: [F.sum_to_shape(x, ["n", 1]), F.sum_to_shape(x, [Dim("m") // 2])],
        [["n", "m"]],
        [["n", 1], [Dim("m") // 2]],
        lambda x: [x.sum(1, keepdims=True), x.sum(0).reshape(-1, 2).sum(1)],
        sizes=[{"n": 3, "m": 4}, {"n": 1, "m": 2}],
    )
