import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from maxjax import DType, Tensor
from maxjax import functional as F
from maxjax.engine import InferenceSession
from maxjax.errors import ArgumentError, DTypeError, ShapeError, UsageError
from maxjax.graph import DeviceRef, Dim, Graph, TensorType
from maxjax.tensor import default_dtype
from tests.drawing import assert_on_draws
from tests.support import Case, assert_matches, assert_named_dims, counting_compiles

pytestmark = pytest.mark.bulk

n = Dim("n")


@pytest.mark.parametrize("name", ["arange", "linspace", "full"])
@assert_on_draws(
    ["i1", "i8", "f2", "f8"],
    start=st.integers(-9, 9),
    stop=st.integers(-9, 9),
    step=st.sampled_from([-3, -1, 1, 4]),
)
def test_creation_matches_numpy(name, dtype, start, stop, step):
    counted, num = np.arange(start, stop, step, dtype), abs(step) + 1
    call, want = {
        "arange": (lambda a, b: F.arange(a, b, step, len(counted), dtype=dtype), counted),
        "linspace": (
            lambda a, b: F.linspace(a, b, num, dtype=dtype),
            np.linspace(start, stop, num, dtype=dtype),
        ),
        "full": (lambda a, b: F.full([2, num], a, dtype=dtype), np.full((2, num), start, dtype)),
    }[name]
    if name == "arange":
        assert np.array_equal(F.arange(start, stop, step, dtype=dtype), counted)
    return Case(call, [np.array(start, np.int32), np.array(stop, np.int32)], want)


@pytest.mark.parametrize(
    ("bounds", "dtype"),
    [
        ((2**62 + 1, 2**62 + 8, 3), np.int64),
        ((2**64 - 1, 2**64 - 8, -3), np.uint64),
        ((-128, 128, 85), np.int8),
        ((255, -1, -51), np.uint8),
    ],
)
def test_arange_is_exact_to_the_ends_of_an_integer_type(bounds, dtype):
    assert F.arange(*bounds, dtype=dtype).tolist() == list(range(*bounds))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
def test_arange_rounds_each_float_once(dtype):
    want = (-1 + np.arange(410) * 0.1).astype(dtype)
    got = np.asarray(F.arange(-1, 40, 0.1, dtype=dtype))
    np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=0, atol=1e-15)


def test_linspace_hits_whole_numbers_and_its_end():
    assert F.linspace(0, 49, 50, dtype=np.int32).tolist() == list(range(50))
    assert F.linspace(0.1, 0.9, 50, dtype=np.float64).tolist()[-1] == 0.9


def test_creation_with_named_dims():
    def call(x):
        return [
            F.arange(0, n, dtype=np.int64),
            F.arange(n, n + 3),
            F.arange(n, 0, -2),
            F.arange(0.0, n, 2, out_dim="evens"),
            F.full([n, n + 1], n),
            F.ones_like(x.type),
            F.linspace(0, 1, n),
        ]

    def reference(x):
        size, f4 = len(x), np.float32
        return [
            np.arange(size),
            np.arange(size, size + 3, dtype=f4),
            np.arange(size, 0, -2, dtype=f4),
            np.arange(0, size, 2, dtype=f4),
            np.full((size, size + 1), size, f4),
            np.ones_like(x),
            np.linspace(0, 1, size, dtype=f4),
        ]

    shapes = [["n"], [3], [(n + 1) // 2], ["evens"], ["n", n + 1], ["n"], ["n"]]
    assert_named_dims(call, [["n"]], shapes, reference, sizes=[{"n": 5}, {"n": 0}])


def test_one_model_serves_every_length_of_a_range_between_tensors():
    types = [TensorType(np.float32, [], DeviceRef.CPU())] * 2
    graph = Graph("range", lambda stop, step: F.arange(0, stop, step, "steps"), types)
    model = InferenceSession().load(graph)
    for stop, step in np.array([[0.3, 0.1], [-2, -0.5], [1, -1]], np.float32):
        [got] = model.execute(np.array(stop), np.array(step))
        np.testing.assert_allclose(got, np.arange(0, stop, step), rtol=1e-6)
    with pytest.raises(ArgumentError, match="step must not be 0"):
        model.execute(1.0, 0.0)


def test_new_values_do_not_compile_again():
    def make(value):
        return F.full([3], value), F.arange(value, value + 3, dtype=np.int32)

    make(1)
    with counting_compiles() as compiles:
        filled, counted = make(2)
    assert not compiles
    assert (filled.tolist(), counted.tolist()) == ([2, 2, 2], [2, 3, 4])


def test_the_default_dtype_applies():
    with default_dtype(DType.int16):
        assert {t.dtype for t in (F.zeros([1]), F.ones([1]), F.arange(0, 1))} == {DType.int16}


def test_full_holds_the_largest_integer():
    assert F.full([], 2**64 - 1, dtype=np.uint64).item() == 2**64 - 1


def test_like_follows_the_kind_and_device_of_its_input():
    device = jax.devices()[-1]
    array = jax.device_put(np.array([1, 2], np.int8), device)
    assert F.zeros_like(array).devices() == {device}
    tensor = Tensor(array)
    for like in (tensor, tensor.type):
        result = F.full_like(like, -3)
        assert (result.type, result.tolist()) == (tensor.type, [-3, -3])
    assert_matches(F.ones_like, [np.zeros(2, bool)], np.ones(2, bool))


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: F.full([1], 256, dtype=np.uint8), ArgumentError, "256 does not fit uint8"),
        (lambda: F.full([1], np.nan, dtype=np.int32), ArgumentError, "nan does not fit"),
        (lambda: F.full([1], 70000, dtype=np.float16), ArgumentError, "does not fit"),
        (lambda: F.full([1], 1j), DTypeError, "real"),
        (lambda: F.zeros([-1]), ShapeError, "^zeros: shape must not be negative"),
        (lambda: F.ones_like([2, 3]), UsageError, "^ones_like: input must be"),
        (lambda: F.arange(0, 300, dtype=np.uint8), ArgumentError, "299 does not fit"),
        (lambda: F.arange(0, 3, 0), ArgumentError, "step must not be 0"),
        (lambda: F.arange(0, np.inf), ArgumentError, "finite"),
        (lambda: F.arange(0, None), UsageError, "stop must be"),
        (lambda: F.arange(0, 7, 3, 2), ShapeError, "has 3 elements"),
        (lambda: F.arange(0, Tensor(7)), ArgumentError, "out_dim must"),
        (lambda: F.arange(0, Tensor(7), 3, 2), ShapeError, "has 3 elements"),
    ],
)
def test_refusals(call, error, match):
    with pytest.raises(error, match=match):
        call()
