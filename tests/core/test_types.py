import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.extend.mlir import ir

from maxjax import DType, MaxjaxError
from maxjax._types.dim import evaluate, minimum, parse_dim
from maxjax.driver import CPU, Accelerator, accelerator_count
from maxjax.dtype import finfo
from maxjax.graph import (
    AlgebraicDim,
    BufferType,
    DeviceRef,
    Dim,
    FilterLayout,
    Shape,
    StaticDim,
    SymbolicDim,
    TensorType,
)
from tests.support import assert_same

pytestmark = pytest.mark.bulk

n, m = Dim("n"), Dim("m")


@pytest.mark.torch
def test_dtype_converts_to_and_from_torch():
    import torch

    assert DType(torch.int8) is DType.int8
    assert DType.bfloat16.to_torch() is torch.bfloat16
    assert DType.from_torch(torch.bool) is DType.bool


def test_dtype_converts_from_numpy_and_jax():
    assert DType("int8") is DType(np.int8) is DType(jnp.int8) is DType.int8
    assert DType.from_numpy(np.dtype(bool)) is DType.bool
    assert jnp.zeros(1, DType.bfloat16).dtype == jnp.bfloat16
    assert DType.float8_e5m2.to_numpy() == np.uint8
    assert (repr(DType.float32), str(DType.float32)) == ("float32", "DType.float32")
    for bad in (lambda: DType("float"[:3]), lambda: DType(None), DType.bfloat16.to_numpy):
        with pytest.raises(ValueError):
            bad()


def test_dtype_properties():
    assert (DType.float4_e2m1fn.size_in_bits, DType.int16.size_in_bytes, DType.int64.align) == (
        4,
        2,
        8,
    )
    assert [d.name for d in DType if d.is_half()] == ["float16", "bfloat16"]
    assert (
        sum(d.is_signed_integral() for d in DType)
        == sum(d.is_unsigned_integral() for d in DType)
        == 4
    )
    assert not DType.bool.is_integral() and not DType.complex64.is_float()
    assert (finfo(DType.float32).eps, DType.bfloat16.finfo().eps) == (2.0**-23, 2.0**-7)
    with pytest.raises(TypeError):
        finfo(DType.int8)


def test_dims_equal_what_they_came_from():
    assert [type(d) for d in (Dim(np.int32(3)), n, n + 1)] == [StaticDim, SymbolicDim, AlgebraicDim]
    assert {3: "a", "n": "b"}[Dim(3)] + {3: "a", "n": "b"}[n] == "ab"
    assert (Dim(3).dim, n.name, Dim(n)) == (3, "n", n)
    assert [repr(d) for d in (Dim(-3), n, n + 1)] == ["Dim(-3)", "Dim('n')", "Dim('n') + Dim(1)"]
    assert pickle.loads(pickle.dumps(n // 2)) == n // 2


def test_static_dims_act_as_ints():
    assert ([0, 1, 2][Dim(2)], Dim(4) ** -0.5, Dim(3) / 2, 7 % Dim(4), f"{Dim(3):02d}") == (
        2,
        0.5,
        1.5,
        3,
        "03",
    )
    assert Dim(2) < 3 <= Dim(3) and np.int64(2) * Dim(3) == 6 and not Dim(0)


def test_static_dims_are_numbers_to_jax():
    def uses(x, size):
        numbers = [jnp.sqrt(size), jnp.arange(size), jnp.full(2, size), jnp.asarray(size)]
        return [*numbers, x * size, jnp.maximum(x, size), jnp.where(x > 0, x, size), jnp.eye(size)]

    x = jnp.ones(2, jnp.bfloat16)
    for got in uses(x, Dim(4)), jax.jit(lambda x: uses(x, Dim(4)))(x):
        jax.tree.map(assert_same, got, uses(x, 4))


def test_comparing_a_named_dim_points_to_the_slice():
    for compare in (lambda: min(n, 512), lambda: Dim(3) <= n + 1, lambda: n > m):
        with pytest.raises(TypeError, match=r"(?s)cannot be compared.*x\[:512\]"):
            compare()


def test_minima_have_one_form():
    assert minimum(n, 4) == minimum(4, n) == minimum(minimum(n, 8), 4) == minimum(n - 1, 3) + 1
    assert minimum(n, m) == minimum(m, n) and minimum(n + 4, 2) == 2 and minimum(n + m, n) == n
    assert minimum(n, 2) != n // 2 and str(minimum(n, 4) * 2) == "min(n, 4) * 2"
    assert pickle.loads(pickle.dumps(minimum(n, 4))) == parse_dim("n + 4 - max(n, 4)")


def test_dims_simplify():
    assert (n + m) * (n - m) == n * n - m * m
    assert (n * m * 4 + m * 4) // (m * (n + 1)) == 4
    assert ((n - 3) // 2 + 1 - 1) // 2 == (n - 3) // 4
    assert (2 * n + 1) // 2 == n and (4 * n) % 2 == 0 and -n + n == 0
    assert [d.name for d in (n * m + n).parameters] == ["m", "n"]


expressions = st.recursive(
    st.sampled_from(["n", "m", "2", "3", "7"]),
    lambda parts: st.one_of(
        st.builds("({} {} {})".format, parts, st.sampled_from("+-*"), parts),
        st.builds("min({}, {})".format, parts, parts),
        st.builds("({} // {})".format, parts, st.sampled_from(["2", "-3", "4", "m", "(n + 1)"])),
    ),
)


@settings(max_examples=200)
@given(expressions, st.integers(0, 40), st.integers(1, 40))
def test_dim_algebra_agrees_with_python(text, n_value, m_value):
    dim = Dim(eval(text, {"n": n, "m": m, "min": minimum}))
    assert evaluate(dim, {"n": n_value, "m": m_value}) == eval(text, {"n": n_value, "m": m_value})
    assert evaluate(parse_dim(str(dim)), {"n": n_value, "m": m_value}) == eval(
        text, {"n": n_value, "m": m_value}
    )


@pytest.mark.parametrize(
    ("mistake", "error_class"),
    [
        (lambda: Dim("a b"), ValueError),
        (lambda: Dim(2**63), ValueError),
        (lambda: Dim(1.5), TypeError),
        (lambda: int(n), TypeError),
        (lambda: n < 3, TypeError),
        (lambda: SymbolicDim(3), TypeError),
        (lambda: Shape(3), TypeError),
        (lambda: TensorType(DType.int8, [-1], CPU()), TypeError),
        (lambda: TensorType(DType.int8, [1], "cpu"), TypeError),
        (lambda: TensorType(DType.int8, ["n"], CPU()).num_elements(), RuntimeError),
        (lambda: TensorType.from_mlir("tensor<f32>"), TypeError),
        (lambda: DeviceRef("tpu"), ValueError),
        (lambda: CPU(99), ValueError),
        (lambda: Accelerator(accelerator_count()), ValueError),
    ],
)
def test_mistakes(mistake, error_class):
    with pytest.raises(error_class) as caught:
        mistake()
    assert isinstance(caught.value, MaxjaxError)


def test_shape():
    shape = Shape((2, "n"))
    assert shape == [2, "n"] and shape != (2, "n")
    assert (shape.rank, shape.static_dims, Shape.is_static(shape)) == (2, [2], False)
    assert (str(shape), repr(shape)) == ("[2, n]", "[Dim(2), Dim('n')]")


def test_a_shape_joins_tuples():
    shape, sizes, pair, nothing = Shape([2, "n", 4]), [1], (2, -1), [None]
    assert shape[:-1] + pair == [2, "n", 2, -1] and pair + shape[2:] + pair == [2, -1, 4, 2, -1]
    assert shape + nothing == [2, "n", 4, None] and {shape: 1}[shape[:]] == 1
    same = sizes
    sizes += shape
    assert same is sizes and sizes == [1, 2, "n", 4]


def test_devices():
    assert CPU() == CPU(0) != CPU(1) and len({CPU(), CPU(0)}) == 1
    assert (repr(CPU()), CPU().label, CPU().api, CPU().is_host) == (
        "Device(type=cpu,id=0)",
        "cpu",
        "cpu",
        True,
    )
    assert DeviceRef.from_device(CPU(1)) == DeviceRef.CPU(1) != CPU(1)
    assert DeviceRef.CPU(-1).to_device() == CPU() and DeviceRef.GPU(7).is_gpu()
    CPU().synchronize()


def test_tensor_type():
    tensor = TensorType(np.int8, (5, 2), CPU())
    assert tensor == TensorType(DType.int8, [5, 2], DeviceRef.CPU()) != tensor.as_buffer()
    assert len({tensor, tensor.as_buffer().as_tensor(), tensor.cast(DType.bool)}) == 2
    assert (tensor.rank, tensor.num_elements(), list(tensor.parameters)) == (2, 10, [])


@pytest.mark.parametrize("dtype", DType)
def test_types_round_trip_through_mlir_text(dtype):
    tensor = TensorType(dtype, ["in", 4, (n + 1) // 2 * m], DeviceRef.GPU(1), FilterLayout.FCRS)
    assert isinstance(tensor.to_mlir(), ir.RankedTensorType)
    with ir.Context():
        restored = TensorType.from_mlir(ir.Type.parse(str(tensor.to_mlir())))
    assert (restored, restored._layout) == (tensor, FilterLayout.FCRS)
    assert BufferType.from_mlir(tensor.as_buffer().to_mlir()) == tensor.as_buffer()


def test_plain_mlir_type():
    with ir.Context():
        plain = TensorType.from_mlir(ir.Type.parse("tensor<?x4xbf16>"))
    assert plain == TensorType(DType.bfloat16, ["dim0", 4], CPU())


def test_a_dtype_equals_the_names_that_an_arrays_dtype_does():
    for name in (jnp.float16, np.float16, np.dtype("f2"), "float16"):
        assert name == DType.float16 and operator.eq(DType.float16, name)
        assert name != DType.bfloat16 and operator.ne(DType.bfloat16, name)
    assert DType.bfloat16 in (jnp.float16, jnp.bfloat16) and DType.int8 in {np.dtype("i1")}
    assert DType.float64 not in (None, "no dtype", 64, np.zeros(()).shape)
