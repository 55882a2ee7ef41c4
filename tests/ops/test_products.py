import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from maxjax import functional as F
from maxjax.errors import ArgumentError, OutOfRangeError, ShapeError
from maxjax.graph import Dim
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

PRODUCTS = {
    "matmul": (F.matmul, np.matmul, np.matmul.signature),
    "outer": (F.outer, np.outer, "(m,n),(k)->()"),
    "cross": (F.cross, np.cross, "(3),(3)->(3)"),
    "tensordot": (
        lambda a, b: F.tensordot(a, b, (-2, -1)),
        lambda a, b: np.tensordot(a, b, (-2, -1)),
        "(k,m),(k)->()",
    ),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", PRODUCTS)
@assert_on_draws(["int8", "int32", "float16", "float32", "float64", "complex64"], data=st.data())
def test_products_match_numpy(name, dtype, data):
    call, reference, signature = PRODUCTS[name]
    shapes = data.draw(hnp.mutually_broadcastable_shapes(signature=signature, max_dims=2))
    arrays = [
        typed(data.draw(hnp.arrays(np.int8, shape, elements=st.integers(-3, 3))), dtype)
        for shape in shapes.input_shapes
    ]
    return Case(call, arrays, np.asarray(reference(*arrays)))


def test_16_bit_floats_accumulate_in_float32():
    ones = np.ones(4096, jnp.bfloat16)
    assert_matches(F.matmul, [ones, ones], np.array(4096, jnp.bfloat16))


def test_an_integer_matrix_takes_the_dtype_of_a_float_one():
    lhs, rhs = np.array([[1, 2]], np.int64), np.array([0.5, 0.25], np.float16)
    assert_matches(F.matmul, [lhs, rhs], np.array([1], np.float16))


def test_products_are_true_float32_unless_the_user_says_otherwise():
    def lowered():
        return jax.jit(lambda x: F.matmul(x, x)).lower(jnp.ones((2, 2))).as_text()

    assert "HIGHEST" in lowered()
    with jax.default_matmul_precision("bfloat16"):
        assert "HIGHEST" not in lowered()


@pytest.mark.parametrize(
    ("call", "shapes", "error", "match"),
    [
        (F.matmul, [(2, 3), (2, 3)], ShapeError, "axis 1 of lhs and axis 0 of rhs .* 3 and 2"),
        (F.matmul, [(2, 1, 1), (3, 1, 1)], ShapeError, r"batch axes of lhs \[2\] and of rhs \[3\]"),
        (F.matmul, [(), (3,)], ShapeError, "lhs must have rank 1 or more"),
        (F.cross, [(2, 3), (4, 3)], ShapeError, "do not broadcast"),
        (F.tensordot, [(3,), (3, 3)], ShapeError, "between 0 and 1"),
        (lambda a, b: F.tensordot(a, b, [0]), [(3,), (3,)], ArgumentError, "a count or a pair"),
        (lambda a, b: F.tensordot(a, b, (0, 1)), [(3,), (3,)], OutOfRangeError, "rhs axis 1"),
    ],
)
def test_refusals(call, shapes, error, match):
    assert_refuses(call, [np.ones(shape, np.float32) for shape in shapes], error, match)


def test_different_names_do_not_contract():
    with pytest.raises(ShapeError, match=r"F\.rebind"):
        compile_graph(F.matmul, tensor_type(np.float32, ["m"]), tensor_type(np.float32, ["n"]))


def test_named_dims():
    assert_named_dims(
        lambda a, b: [F.matmul(a, b), F.tensordot(b, a, (0, 1)), F.outer(a, b), F.cross(b, b * b)],
        [["m", "k"], ["k", 3]],
        [["m", 3], [3, "m"], [Dim("m") * "k", Dim("k") * 3], ["k", 3]],
        lambda a, b: [a @ b, (a @ b).T, np.outer(a, b), np.cross(b, b * b)],
        sizes=[{"m": 2, "k": 4}, {"m": 1, "k": 1}],
    )
