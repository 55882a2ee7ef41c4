import sys

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from maxjax import functional as F
from maxjax.errors import ShapeError
from tests.support import (
    assert_matches,
    assert_named_dims,
    assert_refuses,
    compile_graph,
    tensor_type,
)


def diagonal(x):
    return np.diagonal(x, axis1=-2, axis2=-1)


def without_diagonal(x):
    return x * ~np.eye(*x.shape[-2:], dtype=bool)


CALLS = [
    (F.diagonal, diagonal),
    (F.trace, lambda x: diagonal(x).sum(-1, dtype=x.dtype)),
    (F.diag_embed, lambda x: x[..., None] * np.eye(x.shape[-1], dtype=x.dtype)),
    (F.tensor_diag, lambda x: np.diag(x.ravel()).reshape(x.shape * 2)),
    (lambda x: F.tensor_diag_part(F.tensor_diag(x)), lambda x: x),
    (lambda x: F.set_diagonal(x, F.diagonal(x) * 0), without_diagonal),
    (lambda x: F.band_part(x, 1, 0), lambda x: np.tril(np.triu(x, -1))),
    (lambda x: F.band_part(x, 0, 0, exclude=True), without_diagonal),
]


@settings(max_examples=6)
@given(st.data())
def test_matrix_ops_match_numpy(data):
    call, reference = data.draw(st.sampled_from(CALLS))
    shape = data.draw(hnp.array_shapes(min_dims=2, max_dims=3, min_side=0, max_side=3))
    dtype = data.draw(st.sampled_from([np.int8, np.float16, np.float32, np.complex64]))
    x = data.draw(hnp.arrays(np.int8, shape, elements=st.integers(-9, 9))).astype(dtype)
    assert_matches(call, [x], np.asarray(reference(x)))


def test_a_band_may_be_wider_than_any_index():
    mask = np.ones((3, 3), bool)
    assert_matches(lambda x: F.band_part(x, sys.maxsize, 0), [mask], np.tril(mask))


def test_set_diagonal_needs_the_batch_axes():
    arrays = [np.ones((2, 3, 3), np.float32), np.ones(3, np.float32)]
    assert_refuses(F.set_diagonal, arrays, ShapeError, r"diagonal must have shape \[2, 3\]")


def test_named_dims():
    square = ["n", "n"]
    assert_named_dims(
        lambda x: [call(x) for call, _ in CALLS],
        [square],
        [["n"], [], ["n"] * 3, square * 2, square, square, square, square],
        lambda x: [np.asarray(reference(x)) for _, reference in CALLS],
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
