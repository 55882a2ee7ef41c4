import numpy as np
import pytest
from hypothesis import strategies as st

from maxjax import functional as F
from maxjax.errors import ShapeError, UsageError
from maxjax.graph import DeviceRef, Dim, Graph, TensorType
from tests.drawing import assert_on_draws
from tests.support import Case, assert_matches, assert_named_dims, assert_refuses

pytestmark = pytest.mark.bulk

m, n = Dim("m"), Dim("n")
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.exhaustive
@assert_on_draws(
    ["?", "u1", "f2", "i8"],
    kept=2,
    sizes=st.lists(st.integers(0, 3), min_size=1, max_size=3),
    axis=st.integers(-2, 1),
)
def test_cutting_and_joining_match_numpy(dtype, sizes, axis):
    x = np.arange(2 * sum(sizes)).reshape(-1, 2).swapaxes(0, axis).astype(dtype)

    def call(x):
        parts = F.split(x, sizes, axis)
        twice = F.concat([x, x], axis)
        return [*parts, F.concat(reversed(parts), axis), F.stack(F.chunk(twice, 2, axis), axis)]

    parts = np.split(x, np.cumsum(sizes)[:-1], axis)
    return Case(call, [x], [*parts, np.concatenate(parts[::-1], axis), np.stack([x, x], axis)])


def test_joining_promotes():
    whole = X.astype(np.int32)
    assert_matches(
        lambda x, y: [F.concat([x, y]), F.stack([x, y])],
        [whole, X / 2],
        [np.concatenate([X, X / 2]), np.stack([X, X / 2])],
    )


def test_concat_adds_named_sizes():
    assert_named_dims(
        lambda x, y: [F.concat([x, y, x]), F.stack([x, x], -1)],
        [["n", 2], ["m", 2]],
        [[2 * n + m, 2], ["n", 2, 2]],
        lambda x, y: [np.concatenate([x, y, x]), np.stack([x, x], -1)],
        sizes=[{"n": 2, "m": 3}, {"n": 1, "m": 0}],
    )


def test_cuts_along_and_beside_a_named_axis():
    assert_named_dims(
        lambda x: [*F.split(x, 2, -1), *F.split(x, [1, n - 1]), *F.chunk(x, 2)],
        [["n", 3]],
        [["n", 2], ["n", 1], [1, 3], [n - 1, 3], [n // 2, 3], [n // 2, 3]],
        lambda x: [x[:, :2], x[:, 2:], x[:1], x[1:], *np.split(x, 2)],
        sizes=[{"n": 4}],
    )


def test_named_sizes_that_leave_the_result_open_are_refused():
    types = [TensorType(np.float32, [name, 2], DeviceRef.CPU()) for name in "nm"]
    with Graph("open", input_types=types) as graph:
        with pytest.raises(UsageError, match="number of parts"):
            F.split(graph.inputs[0], 2)
        with pytest.raises(ShapeError, match=r"F\.rebind"):
            F.concat(graph.inputs, axis=1)


def test_one_chunk_of_a_scalar_is_the_scalar():
    assert_matches(lambda x: F.chunk(x, 1), [np.array(2, np.int32)], [np.array(2, np.int32)])


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda x: F.split(x, 0), ShapeError, "at least 1"),
        (lambda x: F.split(x, [1, 3], 1), ShapeError, "adds up to 4"),
        (lambda x: F.chunk(x, 0), ShapeError, "at least 1"),
        (lambda x: F.stack([x, x, x.T]), ShapeError, r"item 2 is \[3, 2\]"),
    ],
)
def test_refusals(call, error, match):
    assert_refuses(call, [X], error, match)
