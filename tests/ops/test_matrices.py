import sys

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from maxjax import functional as F
from maxjax.errors import ShapeError
from tests.drawing import assert_on_draws, typed
from tests.support import (
    Case,
    assert_matches,
    assert_named_dims,
    assert_refuses,
    compile_graph,
    tensor_type,
)

pytestmark = pytest.mark.bulk


def diagonal(x):
    return np.diagonal(x, axis1=-2, axis2=-1)


def without_diagonal(x):
    return x * ~np.eye(*x.shape[-2:], dtype=bool)


CALLS = {
    "diagonal": (F.diagonal, diagonal),
    "trace": (F.trace, lambda x: diagonal(x).sum(-1, dtype=x.dtype)),
    "diag_embed": (F.diag_embed, lambda x: x[..., None] * np.eye(x.shape[-1], dtype=x.dtype)),
    "tensor_diag": (F.tensor_diag, lambda x: np.diag(x.ravel()).reshape(x.shape * 2)),
    "tensor_diag_part": (lambda x: F.tensor_diag_part(F.tensor_diag(x)), lambda x: x),
    "set_diagonal": (lambda x: F.set_diagonal(x, F.diagonal(x) * 0), without_diagonal),
    "band_part": (lambda x: F.band_part(x, 1, 0), lambda x: np.tril(np.triu(x, -1))),
    "band_part/exclude": (lambda x: F.band_part(x, 0, 0, exclude=True), without_diagonal),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CALLS)
@assert_on_draws(["int8", "float16", "float32", "float64", "complex64"], data=st.data())
def test_matrix_ops_match_numpy(name, dtype, data):
    call, reference = CALLS[name]
    shape = data.draw(hnp.array_shapes(min_dims=2, max_dims=3, min_side=0, max_side=3))
    x = typed(data.draw(hnp.arrays(np.int8, shape, elements=st.integers(-9, 9))), dtype)
    return Case(call, [x], np.asarray(reference(x)))


def test_a_band_may_be_wider_than_any_index():
    mask = np.ones((3, 3), bool)
    assert_matches(lambda x: F.band_part(x, sys.maxsize, 0), [mask], np.tril(mask))


def test_set_diagonal_needs_the_batch_axes():
    arrays = [np.ones((2, 3, 3), np.float32), np.ones(3, np.float32)]
    assert_refuses(F.set_diagonal, arrays, ShapeError, r"diagonal must have shape \[2, 3\]")


def test_named_dims():
    square = ["n", "n"]
    assert_named_dims(
        lambda x: [call(x) for call, _ in CALLS.values()],
        [square],
        [["n"], [], ["n"] * 3, square * 2, square, square, square, square],
        lambda x: [np.asarray(reference(x)) for _, reference in CALLS.values()],
        sizes=[{"n": 3}, {"n": 1}],
    )


def test_the_diagonal_of_a_named_rectangle_has_the_smaller_size():
    def call(x):
        found = F.diagonal(x)
        return [found + F.ones(found.shape), F.set_diagonal(x, found * 0)]

    model = compile_graph(call, tensor_type(np.float32, ["n", 3]))
    for rows in (1, 3, 4):
        x = np.arange(rows * 3, dtype=np.float32).reshape(rows, 3)
        raised, cleared = model(x)
        np.testing.assert_array_equal(raised, diagonal(x) + 1)
        np.testing.assert_array_equal(cleared, without_diagonal(x))
