import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from maxjax import Tensor
from maxjax import functional as F
from maxjax.engine import InferenceSession
from maxjax.errors import DTypeError, OutOfRangeError, ShapeError
from maxjax.graph import DeviceRef, Graph, TensorType
from tests.drawing import assert_on_draws
from tests.support import Case, assert_named_dims, assert_refuses

pytestmark = pytest.mark.bulk

X = np.arange(6, dtype=np.float32).reshape(2, 3)
READS = [
    lambda x, i: F.gather(x, i, 0),
    lambda x, i: F.gather_nd(x, F.unsqueeze(i, -1)),
    lambda x, i: F.take_along_axis(x, i),
]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["gather", "gather_nd", "gather_nd/batch", "take_along_axis", "nonzero"]
)
@assert_on_draws(
    ["?", "f2", "i8"],
    indices=hnp.arrays(
        np.int8, st.tuples(st.just(3), st.integers(0, 2)), elements=st.integers(-3, 2)
    ),
    axis=st.integers(-2, 1),
)
def test_gathering_matches_numpy(name, dtype, indices, axis):
    x = np.arange(12).reshape(3, 4).astype(dtype)
    along = np.take_along_axis(x, indices, 1)
    call, want = {
        "gather": (lambda x, i: F.gather(x, i, axis), x.take(indices, axis)),
        "gather_nd": (F.gather_nd, np.stack([x[tuple(vector)] for vector in indices])),
        "gather_nd/batch": (lambda x, i: F.gather_nd(x, i[..., None], batch_dims=1), along),
        "take_along_axis": (F.take_along_axis, along),
        "nonzero": (lambda x, i: F.nonzero(i, np.count_nonzero(indices)), np.argwhere(indices)),
    }[name]
    return Case(call, [x, indices], want)


def test_gathers_keep_named_dims():
    def call(x, y):
        i = F.cast(y > 0, np.int32)
        return [F.gather(x, i, 1), F.take_along_axis(x, i), F.gather_nd(x, i[..., None], 1)]

    def reference(x, y):
        i = (y > 0).astype(int)
        return [x[:, i], np.take_along_axis(x, i, 1), np.take_along_axis(x, i, 1)]

    assert_named_dims(
        call,
        [["b", "n"], ["b", "k"]],
        [["b", "b", "k"], ["b", "k"], ["b", "k"]],
        reference,
        sizes=[{"b": 2, "n": 3, "k": 4}, {"b": 1, "n": 0, "k": 0}],
    )


@pytest.mark.parametrize("read", READS)
def test_a_bad_index_raises_eagerly_and_reads_nan_under_jit(read):
    x, indices = X[1], np.array([-1, 3, -4], np.int32)
    with pytest.raises(OutOfRangeError, match="holds 3"):
        read(Tensor(x), Tensor(indices))
    np.testing.assert_array_equal(
        jax.jit(read)(jnp.asarray(x), jnp.asarray(indices)), [5, np.nan, np.nan]
    )


def test_one_model_serves_every_count_of_nonzero():
    types = [TensorType(np.float32, ["n", 3], DeviceRef.CPU())]
    model = InferenceSession().load(Graph("nonzero", lambda x: F.nonzero(x, "count"), types))
    for x in (X, np.array([[np.nan, -0.0, 0]], np.float32), X[:0]):
        assert np.array_equal(model.execute(x)[0], np.argwhere(x))


def test_a_wrong_count_raises_eagerly_and_marks_spare_rows_under_jit():
    with pytest.raises(ShapeError, match="has 2 nonzero"):
        F.nonzero(Tensor(X[0]), 3)
    rows = jax.jit(lambda x: F.nonzero(x, 3))(jnp.asarray(X[0]))
    assert rows.tolist() == [[1], [2], [np.iinfo(np.int32).min]]


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda x: F.gather(x, x, 0), DTypeError, "integers"),
        (lambda x: F.gather(x[:0], [0], 0), OutOfRangeError, "empty"),
        (lambda x: F.gather_nd(x, 0), ShapeError, "rank 1 or more"),
        (lambda x: F.take_along_axis(x, [[0], [0], [0]]), ShapeError, "broadcast"),
    ],
)
def test_refusals(call, error, match):
    assert_refuses(call, [X], error, match)


@pytest.mark.parametrize("index", [-(2**31), -4, 3, 2**31 - 1])
def test_the_error_names_the_bad_index(index):
    with pytest.raises(OutOfRangeError, match=f"holds {index},"):
        F.gather(jnp.zeros(3), jnp.array([0, -3, index, 2]), axis=0)
