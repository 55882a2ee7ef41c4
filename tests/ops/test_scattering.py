import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from maxjax import Tensor
from maxjax import functional as F
from maxjax.errors import DTypeError, OutOfRangeError, ShapeError
from tests.drawing import assert_on_draws, typed
from tests.support import Case, assert_matches, assert_named_dims, assert_refuses

pytestmark = pytest.mark.bulk

X = np.arange(6, dtype=np.float32).reshape(2, 3)
UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def combined(ufunc, x, where, updates):
    result = x.copy()
    ufunc.at(result, where, updates)
    return result


@pytest.mark.parametrize("dtype", ["?", "f4"])
def test_every_way_to_combine_counts_repeats(dtype):
    x, updates = np.array([0, 2, 3], dtype), np.array([4, 0, 1, 5], dtype)
    indices = np.array([0, 2, -1, 0])

    def call(x, u, i):
        along = [getattr(F, f"scatter_{how}")(x, u, i) for how in UFUNCS]
        return along + [getattr(F, f"scatter_nd_{how}")(x, u, i[:, None]) for how in UFUNCS]

    want = [combined(ufunc, x, indices, updates) for ufunc in UFUNCS.values()]
    assert_matches(call, [x, updates, indices], want * 2, modes=["graph"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", UFUNCS)
@pytest.mark.parametrize("by_vectors", [False, True], ids=["scatter", "scatter_nd"])
@assert_on_draws(
    ["u1", "i8", "f8"],
    indices=hnp.arrays(
        np.int32, st.tuples(st.integers(0, 3), st.integers(0, 2)), elements=st.integers(-3, 2)
    ),
)
def test_scattering_matches_numpy(how, by_vectors, dtype, indices):
    x, rows = typed(np.arange(12).reshape(3, 4), dtype), np.arange(len(indices))
    if by_vectors:
        name, where = f"scatter_nd_{how}", (0 * rows, *indices.T)
    else:
        name, where = f"scatter_{how}", (0, rows[:, None], indices)
    updates = x[None][where] % 3 + 2
    [want] = combined(UFUNCS[how], x[None], where, updates)
    return Case(getattr(F, name), [x, updates, indices], want)


def test_scatters_promote():
    def call(x, u):
        return [
            F.scatter(x, u, [1]),
            F.scatter_nd(x, u, [[1]]),
            F.masked_scatter(x, [False, True], u, 1),
        ]

    arrays = [np.array([1, 2], np.int32), np.array([0.5], np.float32)]
    assert_matches(call, arrays, [np.array([1, 0.5], np.float32)] * 3)


def test_scatters_keep_named_dims():
    def call(x, u):
        i = F.cast(u > 0, np.int32)
        return [
            F.scatter_add(x, u, i),
            F.scatter_nd_add(x, u[:, 0], i),
            F.index_add(x, F.tile(u, [1, 2]), i[:, 0]),
            F.masked_scatter(x, [1, 0, 0, 0], u, "count"),
        ]

    def reference(x, u):
        i, filled = (u > 0).astype(int), x.copy()
        filled[:, 0] = u.ravel()[: len(x)]
        return [
            combined(np.add, x, (np.arange(len(u))[:, None], i), u),
            combined(np.add, x, tuple(i.T), u[:, 0]),
            combined(np.add, x, i[:, 0], np.tile(u, 2)),
            filled,
        ]

    shapes = [["n", 4], ["k", 2]]
    assert_named_dims(call, shapes, [["n", 4]] * 4, reference, sizes=[{"n": 3, "k": 2}])


def test_half_precision_updates_add_up_in_float32():
    ones = jnp.ones(1000, jnp.bfloat16)
    assert F.index_add(ones[:1] * 0, ones, jnp.zeros(1000, int)).tolist() == [1000]


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
def test_scatter_mul_has_a_derivative_at_repeats_and_zeros(derivative):
    x, updates = jnp.array([2.0, 3, 5, 7]), jnp.array([3.0, 4, 0, 6, 0, 0])

    def total(x, updates):
        return F.scatter_mul(x, updates, jnp.array([0, 0, 1, 1, 2, 2])).sum()

    by_x, by_updates = jax.jit(derivative(total, (0, 1)))(x, updates)
    np.testing.assert_allclose(by_x, [12, 0, 0, 1])
    np.testing.assert_allclose(by_updates, [8, 6, 18, 0, 0, 0], rtol=1e-6)


@pytest.mark.parametrize(
    "write", [F.scatter, F.index_add, lambda x, u, i: F.scatter_nd(x, u, i[:, None])]
)
def test_a_bad_index_raises_eagerly_and_is_dropped_under_jit(write):
    arrays = np.zeros(3, np.float32), X[1], np.array([-1, 3, -4], np.int32)
    with pytest.raises(OutOfRangeError, match="holds 3"):
        write(*map(Tensor, arrays))
    assert jax.jit(write)(*map(jnp.asarray, arrays)).tolist() == [0, 0, 3]


@pytest.mark.parametrize("count", [0, 2])
def test_masked_scatter_needs_enough_updates(count):
    with pytest.raises(ShapeError, match=f"selects 5 positions, but updates has only {count}"):
        F.masked_scatter(Tensor(X), X, Tensor(X[0, :count]), "n")


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda x: F.scatter(x, x.T, np.zeros((3, 2), int)), ShapeError, "only along axis 1"),
        (lambda x: F.scatter_nd(x, x, [[0]]), ShapeError, r"must have shape \[1, 3\]"),
        (lambda x: F.scatter_nd_max(F.complex(x, x), x, [[0], [1]]), DTypeError, "real"),
        (lambda x: F.masked_scatter(x[0], x, x, 6), ShapeError, "fewer axes"),
    ],
)
def test_refusals(call, error, match):
    assert_refuses(call, [X], error, match)
