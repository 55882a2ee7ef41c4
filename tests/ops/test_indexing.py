"""Indexing and assignment by arrays and masks, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import maxjax
from maxjax import BufferType, DType, Tensor
from maxjax import functional as F
from maxjax.driver import Buffer
from tests.indices import draw_index, with_arrays
from tests.support import (
    Case,
    assert_all_match,
    assert_matches,
    assert_refuses,
    assert_same,
    compile_graph,
    counting_compiles,
    tensor_type,
)

pytestmark = pytest.mark.bulk

A = np.arange(120, dtype=np.float32).reshape(4, 3, 5, 2)
ROWS = A[:, :, 0, 0]
CHECKED = ("tensor", "lazy", "graph")
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 13))]


def back(result, like):
    return result if isinstance(like, Tensor | maxjax.graph.TensorValue) else jnp.asarray(result)


def drawn(seed, distinct=False):
    """Yields an index, those of its arrays that are to be operands, and the modes that take it."""
    rng = np.random.default_rng(seed)
    for _ in range(10):
        key = draw_index(rng, A.shape, distinct)
        # A Tensor of one element is an int, so those stay NumPy's.
        arrays = [x for x in key if isinstance(x, np.ndarray) and x.size > 1 and rng.random() < 0.6]
        has_mask = any(x.dtype == bool for x in arrays)
        yield rng, key, arrays, CHECKED if has_mask else (*CHECKED, "jit32")


@pytest.mark.parametrize("seed", SEEDS)
def test_reads_are_numpys(seed):
    def case(key, arrays, modes):
        def read(x, *operands):
            return back(Tensor(x)[with_arrays(key, arrays, operands)], x)

        return Case(read, [A, *arrays], A[key], modes, name=str(key))

    assert_all_match([case(*rest) for _, *rest in drawn(seed)])


@pytest.mark.parametrize("seed", SEEDS)
def test_assignments_are_numpys(seed):
    def case(rng, key, arrays, modes):
        shape = [size if rng.random() < 0.7 else 1 for size in A[key].shape]
        source = -rng.random(shape[rng.integers(len(shape) + 1) * rng.integers(2) :], np.float32)
        want = A.copy()
        want[key] = source

        def write(x, source, *operands):
            y = Tensor(x)
            y[with_arrays(key, arrays, operands)] = source
            return back(y, x)

        return Case(write, [A, source, *arrays], want, modes, name=f"{key} = {source.shape}")

    assert_all_match([case(*drawing) for drawing in drawn(seed, distinct=True)])


@pytest.mark.parametrize(
    "key",
    [
        np.s_[:, [0, 2], ..., [1, 0], :],  # an empty `...` still parts the arrays
        np.s_[:, [0, 2], None, [1, 0]],
        np.s_[0, :, [1, 2]],
        np.s_[(0, 1), 1:],
        np.s_[[], :],
        np.s_[[], 1],
        [True, False, True, False],
        [[0, 1], [2, 3]],
        np.array([2]),
        np.s_[jnp.array([1]), jnp.array([2], jnp.uint8)],
        np.zeros(4, bool),
    ],
    ids=str,
)
def test_corners(key):
    x, want = Tensor(A), A.copy()
    assert_same(x[key], A[key])
    x[key] = want[key] = -1
    assert_same(x, want)


def test_what_max_reads_as_ints_stays_so():
    x, one = Tensor(A), Tensor([2], dtype=DType.int64)
    assert_same(x[[0, 1]], A[0, 1])
    assert_same(x[one], A[2])
    assert_same(x[one, [1]], A[[2], [1]])


def test_a_traced_mask_takes_a_value_that_is_the_same_everywhere_or_of_known_size():
    def fill(x, values):
        rows, row, counted = Tensor(x), Tensor(x), Tensor(x)
        rows[rows > 50] = 0
        row[1, row[1] > 35] = -1
        counted[counted[:, 0] > 50] = values
        return [back(y, x) for y in (rows, row, counted)]

    values, want = -ROWS[:2], [ROWS.copy() for _ in range(3)]
    want[0][ROWS > 50], want[1][1, ROWS[1] > 35], want[2][ROWS[:, 0] > 50] = 0, -1, values
    assert_matches(fill, [ROWS, values], want)
    types = (tensor_type("float32", x.shape) for x in (ROWS, values))
    assert "1 XLA program" in compile_graph(fill, *types).explain()
    with pytest.raises(TypeError, match=r"F\.where"):
        jax.jit(lambda x: x[x > 0])(Tensor(A))


def test_what_one_mask_selects_has_one_size():
    def doubled(x):
        y, mask = Tensor(x), x > 50
        y[mask] = x[mask] + y[mask]
        return y

    assert_matches(doubled, [ROWS], np.where(ROWS > 50, 2 * ROWS, ROWS), CHECKED)


def test_a_new_mask_compiles_no_store():
    x = Tensor(ROWS)
    x[x > 80] = 0
    with counting_compiles() as compiles:
        x[x > 20] = 0
    assert compiles == []


def test_an_index_out_of_range():
    bad = np.array([0, -6])
    message = "holds -6, out of range for axis 2 of size 5"
    assert_refuses(lambda x, i: x[..., i, :], [A, bad], IndexError, message, CHECKED)
    assert_refuses(lambda x, i: x[None, :, 1, i], [A, bad], IndexError, message, CHECKED)
    x = Tensor(A)
    for key in np.s_[:, 1, bad], np.s_[1:, :, bad]:
        with pytest.raises(IndexError, match=message):
            x[key] = 0
    assert_same(x, A)
    assert_same(jax.jit(lambda x, i: x[0, 0, i, 1])(x, bad), np.float32([1, np.nan]))


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (np.s_[[0, 1], 3], IndexError, "index 3 is out of range for axis 1 of size 3"),
        (np.s_[[0, 1], [0, 1, 2]], ValueError, r"\[2\] and index 1 \[3\] do not broadcast"),
        (np.s_[:, np.ones(4, bool)], IndexError, r"axis 1 on must have shape \[3\], got \[4\]"),
        (np.s_[np.ones((4, 3), bool), 0, 0, 0], IndexError, "5 indices for a tensor of rank 4"),
        (np.s_[..., [0], ...], ValueError, "only one"),
        (np.s_[:, [0.5]], Exception, "must hold integers"),
        (np.s_[[0], 1.0], TypeError, "must be an integer"),
        (np.s_[:, [[0], [1, 2]]], ValueError, "ragged"),
    ],
)
def test_bad_indices(key, error, message):
    assert_refuses(lambda x: Tensor(x)[key], [A], error, message)
    assert_refuses(lambda x: Tensor(x).__setitem__(key, 0), [A], error, message)


def test_bad_sources():
    def write(x, source):
        Tensor(x)[[0, 1], :] = source

    assert_refuses(write, [ROWS, ROWS], ValueError, r"\[4, 3\] does not broadcast to \[2, 3\]")
    assert_refuses(write, [ROWS, np.int8(1)], Exception, "source is int8")


def test_buffers_and_narrow_floats():
    def write(cache, rows):
        cache[rows, 1] = 7
        cache[cache[...] == 0] = 1
        return cache[rows]

    want = np.array([[1, 7], [1, 1], [1, 7]], jnp.bfloat16)
    kept, given = (Buffer.from_numpy(np.zeros_like(want)) for _ in range(2))
    types = BufferType("bfloat16", [3, 2], given.device), tensor_type("int64", [2])
    assert_same(compile_graph(write, *types)(given, np.array([0, -1]))[0], want[[0, -1]])
    kept[[0, -1], 1] = 7
    assert_same(given, want)
    assert_same(kept[[0, 2], [1, 1]], want[[0, 2], [1, 1]])


def test_gradients():
    def loss(x, source, wrap):
        y = wrap(x)
        picked = y[[0, 0, 2], [1, 1, 0]]
        if wrap is Tensor:
            y[[3, 1], 2] = source
        else:
            y = y.at[np.array([3, 1]), 2].set(source)
        return (jnp.asarray(y) ** 2).sum() + jnp.asarray(F.sum(picked**2))[0]

    got, want = (jax.grad(loss, (0, 1))(ROWS, ROWS[0, 1:], wrap) for wrap in (Tensor, jnp.asarray))
    jax.tree.map(assert_same, got, want)
