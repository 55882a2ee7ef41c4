import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis.extra import numpy as hnp

from maxjax import Dim, DType, Tensor
from maxjax import functional as F
from maxjax._types.dim import minimum
from tests.drawing import assert_on_draws
from tests.support import (
    Case,
    assert_matches,
    assert_named_dims,
    assert_refuses,
    assert_same,
    compile_graph,
    tensor_type,
)

pytestmark = pytest.mark.bulk

A = np.arange(24, dtype=np.float32).reshape(4, 3, 2)
n = Dim("n")


@assert_on_draws(["float32"], kept=12, index=hnp.basic_indices(A.shape, allow_newaxis=True))
def test_basic_indexing_is_numpys(dtype, index):
    x = A.astype(dtype)
    return Case(lambda x: F.slice_tensor(x, index), [x], x[index])


@pytest.mark.parametrize("bounds", [(1, 3, 1), (-3, 9, 2), (3, -9, -1), (2, 1, 1)])
def test_tensor_bounds(bounds):
    want = A[slice(*bounds)]
    assert_matches(lambda x, *b: F.slice_tensor(x, [(slice(*b), len(want))]), [A, *bounds], want)


def test_tensor_bounds_give_their_own_size():
    assert_same(Tensor(A)[Tensor(1, dtype=DType.int32) :, np.array(2)], A[1:, 2])
    modes = ("tensor", "lazy", "graph")
    assert_matches(lambda x, i: x[(slice(None, i), "k")] * 2, [A, -1], A[:-1] * 2, modes)
    assert_refuses(
        lambda x, i: F.slice_tensor(x, [slice(i)]),
        [A, 2],
        TypeError,
        "pair",
        ["graph", "jit32", "jit64"],
    )


def test_named_dims():
    def cuts(x, table):
        half = x.shape[0] // 2
        return [x[1:], x[-1], x[::2], x[::-1, 0], x[:2], x[half:], x[-half:], table[: x.shape[0]]]

    shapes = [[n - 1, 3], [3], [(n + 1) // 2, 3], [n], [minimum(n, 2), 3]]
    shapes += [[n - n // 2, 3], [n // 2, 3], [n]]
    assert_named_dims(cuts, [["n", 3], [9]], shapes, cuts, [{"n": 2}, {"n": 5}])


@pytest.mark.parametrize("cut", [lambda x: x[: n + 1], lambda x: x[2], lambda x: x[3:n]])
def test_indices_and_named_bounds_are_checked_when_the_model_runs(cut):
    model = compile_graph(cut, tensor_type(DType.float32, ["n"]))
    with pytest.raises(
        IndexError, match=r"(?s)out of range for axis 0 of size 2.*test_slicing\.py"
    ):
        model(np.zeros(2, np.float32))


def test_a_bad_tensor_index():
    def pick(x, i):
        return F.slice_tensor(x, [0, i])

    for bad in (np.int8(-4), np.uint64(2**64 - 1)):
        assert_refuses(pick, [A, bad], IndexError, "axis 1 of size 3", ["tensor", "lazy", "graph"])
    assert_same(jax.jit(pick)(A, 3), np.full(2, np.nan, "f4"))
    assert_same(jax.jit(pick)(A.astype("i1"), 3), np.full(2, -128, "i1"))


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (1.0, "must be an integer"),
        ([[0, 1]], "F.gather"),
        (np.array([0, 1]), "F.gather"),
        (jnp.float32(1), "must hold integers"),
        ([(slice(0, 2), 3)], "has size 2, not 3"),
    ],
)
def test_mistakes(index, message):
    assert_refuses(lambda x: F.slice_tensor(x, index), [A], Exception, message)


def test_gradient():
    want = np.zeros_like(A)
    want[3:0:-2, 1] = 1
    assert_same(jax.grad(lambda x: F.slice_tensor(x, np.s_[3:0:-2, 1]).sum())(A), want)
