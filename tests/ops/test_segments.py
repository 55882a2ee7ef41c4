import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from maxjax import Tensor
from maxjax import functional as F
from maxjax.errors import ArgumentError, MaxjaxError, OutOfRangeError
from tests.drawing import assert_on_draws, typed
from tests.support import Case, assert_matches, assert_named_dims, compile_graph, tensor_type

pytestmark = pytest.mark.bulk

REFERENCES = {
    "segment_sum": lambda rows: rows.sum(0),
    "segment_prod": lambda rows: rows.prod(0),
    "segment_mean": lambda rows: rows.sum(0) / max(len(rows), 1),
    "segment_sqrt_n": lambda rows: rows.sum(0) / max(len(rows), 1) ** 0.5,
    "segment_max": lambda rows: rows.max(0) if len(rows) else 0,
    "segment_min": lambda rows: rows.min(0) if len(rows) else 0,
}


def by_segment(name, values, ids, count):
    dtype = np.float32 if name == "segment_sqrt_n" and values.dtype.kind == "i" else values.dtype
    result = np.empty((count, *values.shape[ids.ndim :]), dtype)
    for segment in range(count):
        result[segment] = REFERENCES[name](values[ids == segment])
    return result


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", REFERENCES)
@assert_on_draws(["int32", "float32", "float64"], data=st.data())
def test_segment_ops_match_numpy(name, dtype, data):
    shape = data.draw(hnp.array_shapes(max_dims=3, min_side=0, max_side=4))
    values = typed(data.draw(hnp.arrays(np.int8, shape, elements=st.integers(-3, 3))), dtype)
    id_shape = shape[: data.draw(st.integers(0, len(shape)))]
    ids = data.draw(hnp.arrays(np.int8, id_shape, elements=st.integers(-1, 3)))
    count = data.draw(st.integers(0, 4))
    want = by_segment(name, values, ids, count)
    return Case(lambda x, i: getattr(F, name)(x, i, count), [values, ids], want)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_integer_mean_does_not_overflow(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values, ids = np.array([high, low, high - 1, low + 1], dtype), np.array([0, 2, 0, 2], np.int32)
    want = np.array([high - 1, 0, low + 1], dtype)
    assert_matches(lambda x, i: F.segment_mean(x, i, 3), [values, ids], want)


def test_bfloat16_accumulates_in_float32():
    ones, ids = jnp.ones(1024, jnp.bfloat16), jnp.zeros(1024, int)
    assert F.segment_sum(ones, ids, 1).tolist() == [1024]
    assert F.bincount(ids, ones, length=1).tolist() == [1024]


def test_narrow_ids_reach_the_end_of_their_range():
    ids = Tensor(np.array([255, 0, 255], np.uint8))
    assert F.bincount(ids).tolist() == [1, *[0] * 254, 2]


def test_ids_may_be_a_list_and_fill_value_a_tensor():
    result = F.segment_max(Tensor([1.0, 2.0]), [2, 2], fill_value=Tensor(-1.0))
    assert result.tolist() == [-1, -1, 2]


def test_derivatives_of_segment_prod_with_zeros():
    ids = jnp.array([0, 1, 0, -1, 1, 0, 9, 1])
    x = jnp.array([2.0, 0.0, 0.0, 5.0, 0.0, 3.0, 5.0, 7.0])

    def total(x):
        return F.segment_prod(x, ids, 3).sum()

    assert jax.jit(jax.grad(total))(x).tolist() == [0, 0, 6, 0, 0, 0, 0, 0]
    assert jax.jit(jax.hessian(total))(x)[1].tolist() == [0, 0, 0, 0, 7, 0, 0, 0]


@pytest.mark.parametrize(("count", "want"), [(3, [0, 1, 0, 0]), (0, [0, 0, 0, 0])])
def test_dropped_rows_get_no_gradient(count, want):
    ids = jnp.array([0, 0, -1, 7])
    gradient = jax.grad(lambda x: F.segment_max(x, ids, count).sum())(jnp.array([1.0, 2, 2, 2]))
    assert gradient.tolist() == want


@pytest.mark.parametrize(
    ("call", "keyword"), [(lambda i: F.segment_sum(i, i), "num_segments"), (F.bincount, "length")]
)
def test_a_traced_call_must_be_given_its_size(call, keyword):
    with pytest.raises(MaxjaxError, match=keyword):
        jax.jit(call)(jnp.array([0, 1]))
    with pytest.raises(MaxjaxError, match=keyword):
        compile_graph(call, tensor_type(np.int32, [2]))


def test_bincount_refuses_a_negative_value_but_drops_it_under_jit():
    x = jnp.array([1, -3, 1])
    with pytest.raises(OutOfRangeError, match="bincount: x holds -3"):
        F.bincount(x, length=2)
    assert jax.jit(lambda x: F.bincount(x, length=2))(x).tolist() == [0, 2]


def test_bincount_refuses_negative_limits():
    for keyword in ("minlength", "maxlength", "length"):
        with pytest.raises(ArgumentError, match=f": {keyword} must not be negative"):
            F.bincount(jnp.array([1]), **{keyword: -1})


def test_named_dims():
    def call(x, keys, like):
        ids = F.argmax(keys, keepdims=False)
        return [
            *(getattr(F, name)(x, ids, "k") for name in REFERENCES),
            F.bincount(ids, length="k"),
        ]

    def reference(x, keys, like):
        ids, k = keys.argmax(-1), len(like)
        counts = np.bincount(ids, minlength=k)[:k]
        return [*(by_segment(name, x, ids, k) for name in REFERENCES), counts]

    assert_named_dims(
        call,
        [["n", 2], ["n", 3], ["k"]],
        [*[["k", 2]] * len(REFERENCES), ["k"]],
        reference,
        sizes=[{"n": 6, "k": 4}, {"n": 1, "k": 1}],
    )
