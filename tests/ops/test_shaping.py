import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from maxjax import Tensor
from maxjax import functional as F
from maxjax.errors import ArgumentError, ShapeError
from maxjax.graph import Dim
from tests.drawing import assert_on_draws
from tests.support import Case, assert_matches, assert_named_dims, assert_refuses

pytestmark = pytest.mark.bulk

b, n = Dim("b"), Dim("n")
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@assert_on_draws(
    ["?", "i8", "c8"], kept=2, shape=hnp.array_shapes(min_side=0, max_side=3), data=st.data()
)
def test_shaping_matches_numpy(dtype, shape, data):
    x = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    axes = st.integers(-x.ndim, x.ndim - 1)
    i, j, order = data.draw(st.tuples(axes, axes, st.permutations(range(x.ndim))))

    def call(x):
        return [
            F.reshape(x, shape[::-1]),
            F.flatten(x),
            F.squeeze(F.unsqueeze(x, i), i),
            F.transpose(x, i, j),
            F.permute(x, order),
            F.broadcast_to(x, [2, *shape]),
        ]

    want = [x.reshape(shape[::-1]), x.ravel(), x, x.swapaxes(i, j), x.transpose(order)]
    return Case(call, [x], [*want, np.stack([x, x])])


def test_reshape_infers_a_size_beside_named_ones_even_if_one_is_zero():
    assert_named_dims(
        lambda x: [F.reshape(x, [*x.shape[:2], 2, -1]), F.reshape(x, [-1, 6]), F.flatten(x, 1)],
        [["b", "n", 6]],
        [["b", "n", 2, 3], [b * n, 6], ["b", n * 6]],
        lambda x: [x.reshape(*x.shape[:2], 2, 3), x.reshape(-1, 6), x.reshape(len(x), -1)],
        sizes=[{"b": 2, "n": 3}, {"b": 1, "n": 0}],
    )


def test_reshape_checks_what_it_cannot_prove_when_the_model_runs():
    def check(size):
        assert_named_dims(
            lambda x: F.reshape(x, [-1, 2]),
            [["n"]],
            [[n // 2, 2]],
            lambda x: x.reshape(-1, 2),
            sizes=[{"n": size}],
        )

    check(4)
    with pytest.raises(ShapeError, match="x has 5 elements"):
        check(5)


def test_named_dims_move_with_their_axes():
    assert_named_dims(
        lambda x: [
            F.permute(x, [2, 0, 1]),
            F.transpose(F.squeeze(x, 1), 0, 1),
            F.broadcast_to(F.unsqueeze(x, 0), [2, "b", n + 1, "n"]),
        ],
        [["b", 1, "n"]],
        [["n", "b", 1], ["n", "b"], [2, "b", n + 1, "n"]],
        lambda x: [
            x.transpose(2, 0, 1),
            x[:, 0].T,
            np.broadcast_to(x, (2, len(x), x.shape[2] + 1, x.shape[2])),
        ],
        sizes=[{"b": 2, "n": 3}],
    )


def test_broadcast_to_binds_names_to_a_tensor_shape():
    def call(x, shape):
        return F.broadcast_to(x, shape, out_dims=["copies", 2, 3])

    assert np.array_equal(call(Tensor(X), Tensor(np.array([2, 2, 3]))), [X, X])
    with pytest.raises(ShapeError, match="shape holds 4"):
        call(Tensor(X), Tensor(np.array([2, 4, 3])))


def test_sizes_may_come_as_a_numpy_array():
    assert_matches(
        lambda x: [F.reshape(x, np.array([3, 2])), F.broadcast_to(x, np.array([1, 2, 3]))],
        [X],
        [X.reshape(3, 2), X[None]],
    )


def test_rebind_renames_and_checks_when_the_model_runs():
    def check(size):
        assert_named_dims(
            lambda x, y: F.rebind(x, [y.shape[0], "width"], "one row each"),
            [["n", 2], ["b"]],
            [["b", "width"]],
            lambda x, y: x,
            sizes=[{"n": size, "b": 3}],
        )

    check(3)
    with pytest.raises(ShapeError, match="one row each"):
        check(2)


def test_rebind_gives_a_repeated_name_one_size():
    assert F.rebind(jnp.eye(2), ["n", "n"]).shape == (2, 2)
    with pytest.raises(ShapeError, match="square"):
        F.rebind(Tensor(X), ["n", "n"], "square")


def test_reshaping_takes_jax_symbolic_sizes():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 6"), np.float32)
    result = jax.eval_shape(lambda x: F.reshape(x, [x.shape[0], 2, -1]), spec)
    assert result.shape == (spec.shape[0], 2, 3)


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda x: F.reshape(x, [-2, 3]), ShapeError, "no negative size"),
        (lambda x: F.reshape(x, [4, -1]), ShapeError, "a multiple of 4"),
        (lambda x: F.permute(x, 1), ArgumentError, "each of the 2 axes"),
        (lambda x: F.broadcast_to(x, [-1, 2, 3]), ShapeError, "negative"),
        (lambda x: F.broadcast_to(x, F.cast(x[0], np.int32)), ArgumentError, "out_dims"),
        (lambda x: F.rebind(x, [3, 2], "rows first"), ShapeError, "rows first"),
    ],
)
def test_refusals(call, error, match):
    assert_refuses(call, [X], error, match)
