"""Small ops of several families, each against its namesake in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import DType
from maxjax import functional as F
from tests.support import Case, assert_all_match, assert_refuses, assert_same

pytestmark = pytest.mark.bulk

X = np.float32([[3, -np.inf, 1, np.nan], [2, 2, np.inf, -1], [0, 5, -7, 4]])
WHOLE = np.int8([[3, -128, 127, 0], [2, 2, 9, -1], [0, 5, -7, 4]])
KINDS = [X, X.astype(jnp.bfloat16), WHOLE, WHOLE > 2, X[:, :0]]


def like_numpy(ours, numpys, *arguments):
    def case(x, args):
        want = numpys(x.astype(np.float32), *args).astype(x.dtype)
        return Case(lambda x: ours(x, *args), [x], want, name=f"{x.dtype}{x.shape} {args}")

    first, *others = arguments
    assert_all_match([case(x, first) for x in KINDS] + [case(X, args) for args in others])


@pytest.mark.exhaustive
def test_sort():
    like_numpy(F.sort, np.sort, (), (0,))
    like_numpy(lambda x: F.sort(x, ascending=False), lambda x: np.sort(x)[:, ::-1], ())


@pytest.mark.exhaustive
def test_flip():
    like_numpy(F.flip, np.flip, (), (-1,), ([1, 0],), ((),))


def test_roll():
    like_numpy(F.roll, np.roll, (5,), (-9, -1), (1, (0, 1)), ([1, 2], [1, 0]), ((1, 2), 1))


def test_triangles():
    like_numpy(F.tril, np.tril, (), (-1,), (2**40,))
    like_numpy(F.triu, np.triu, (np.int64(1),), (-1,))


def test_cummax():
    like_numpy(F.cummax, np.maximum.accumulate, (-1,), (0,))
    like_numpy(
        lambda x: F.cummax(x, 0, reverse=True), lambda x: np.maximum.accumulate(x[::-1])[::-1], ()
    )


def test_the_latest_of_equal_maxima_gets_the_gradient():
    gradient = jax.grad(lambda x: F.cummax(x).sum())(np.float32([2, 1, 2, 0, 0, 3]))
    assert_same(gradient, np.float32([2, 0, 3, 0, 0, 1]))


def test_eye():
    assert_all_match(
        [
            Case(lambda x: F.eye(3) + x, [np.float32(0)], np.eye(3, dtype="f4")),
            Case(lambda x: F.eye(3, 2, -1, dtype="int8") + x, [np.int8(0)], np.eye(3, 2, -1, "i1")),
            Case(lambda x: F.eye(0, 2) + x, [np.float32(0)], np.eye(0, 2, dtype="f4")),
        ]
    )


def test_one_hot():
    ids = np.uint8([[2, 0], [255, 2]])
    hot = np.eye(300, dtype=np.int64)[ids]
    assert_all_match(
        [
            Case(lambda x: F.one_hot(x, 300), [ids], hot),
            Case(lambda x: F.one_hot(x, 0), [ids[:0]], hot[:0, :, :0]),
            Case(lambda x: F.one_hot(x, 300, axis=0, dtype=DType.bool), [ids[0]], hot[0].T > 0),
            Case(F.one_hot, [ids], hot[..., :256], modes=["tensor", "lazy"]),
            Case(lambda x: F.one_hot(x, "classes"), [ids], hot[..., :256], modes=["graph"]),
        ]
    )
    for bad in (-1, 3):
        match, modes = f"index {bad} is out of range for 3 classes", ["tensor", "graph"]
        assert_refuses(lambda x: F.one_hot(x, 3), [[0, bad]], IndexError, match, modes)


def test_nan_to_num():
    pair = X.astype(np.complex64)
    pair.imag = X[::-1]
    given = {"nan": np.inf, "posinf": 7, "neginf": -2}
    assert_all_match(
        [
            *(
                Case(F.nan_to_num, [x], np.nan_to_num(x))
                for x in (X, X.astype("f2"), X.astype("f8"), WHOLE, pair)
            ),
            Case(lambda x: F.nan_to_num(x, **given), [X], np.nan_to_num(X, **given)),
        ]
    )


def test_normalize():
    x = np.float32([[3, -400, 1], [0, 0, 0], [2, 500, -7]])

    def case(x, axis, ord):
        norm = np.linalg.norm(x.astype("f4"), ord, axis, keepdims=True)
        want = (x / np.maximum(norm, 1e-12)).astype(x.dtype if x.dtype.kind == "f" else "f4")
        return Case(lambda x: F.normalize(x, axis, ord=ord), [x], want)

    others = [case(x.astype(dtype), -1, 2) for dtype in ("f2", "i4")]
    assert_all_match([case(x, 0, 1), case(x, 1, 3), case(x, 1, np.inf), *others])
    gradient = jax.grad(lambda x: F.normalize(x).sum())(x[1])
    assert_same(gradient, np.full(3, 1e12, "f4"))


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda x: F.roll(x, [1, 2, 3], [0, 1]), ValueError, "one for each axis"),
        (lambda x: F.flip(x, [0, -2]), ValueError, "repeats an axis"),
        (lambda x: F.sort(x, 2), IndexError, "axis 2 is out of range"),
        (lambda x: F.tril(x[0]), ValueError, "rank 2 or more"),
        (lambda x: F.eye(-1), ValueError, "must not be negative"),
        (lambda x: F.one_hot(x, 3), TypeError, "must hold integers"),
        (lambda x: F.normalize(x, epsilon=-1), ValueError, "epsilon must be 0 or more"),
    ],
)
def test_bad_arguments(call, error, match):
    assert_refuses(call, [X], error, match)
