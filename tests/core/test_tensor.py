import copy
import operator
import pickle
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import DType, Tensor, TensorType
from maxjax.driver import CPU, Buffer, DLPackArray
from maxjax.tensor import default_device, default_dtype, defaults, defaults_like
from tests.support import assert_same

pytestmark = pytest.mark.bulk

A = np.array([[1.5, -2, 3], [4, 5, -6.5]], np.float32)
B = np.array([2, -3, 4], np.float32)


def aligned(size):
    """JAX borrows NumPy memory only when it is aligned like this."""
    memory = np.zeros(size + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][:size]


def test_lists_take_the_default_dtype():
    assert_same(Tensor([[1, True]]), np.float32([[1, 1]]))
    assert_same(Tensor(range(3), dtype=np.int8), np.int8([0, 1, 2]))
    assert_same(Tensor([1, 2**63 + 1], dtype=DType.uint64), np.uint64([1, 2**63 + 1]))
    assert_same(Tensor([1j]), np.complex64([1j]))
    assert_same(Tensor(Tensor(A).shape, dtype=DType.int32), np.int32([2, 3]))


@pytest.mark.parametrize("dtype", ["bool", "int64", "float64", "bfloat16", "float8_e5m2"])
def test_arrays_keep_their_dtype(dtype):
    want = A.astype(jnp.dtype(dtype))
    assert_same(Tensor(want.T[::-1]), want.T[::-1])


@pytest.mark.torch
@pytest.mark.parametrize("dtype", ["bool", "int64", "float64", "bfloat16", "float8_e5m2"])
def test_torch_arrays_keep_their_dtype(dtype):
    import torch

    want = A.astype(jnp.dtype(dtype))
    source = torch.tensor(A, requires_grad=True).to(getattr(torch, dtype))
    assert_same(Tensor(source.T), want.T)
    assert_same(Tensor.from_dlpack(source.detach().T), want.T)


def test_the_constructor_copies():
    source = aligned(64)
    made = [Tensor(source), Buffer.from_numpy(source)]
    made.append(Tensor.zeros([64]) + source)
    source[:] = 1
    assert [np.asarray(x).sum() for x in made] == [0] * 3


@pytest.mark.torch
def test_the_constructor_copies_a_torch_array():
    import torch

    source = aligned(64)
    made = Tensor(torch.from_numpy(source))
    source[:] = 1
    assert np.asarray(made).sum() == 0


def test_dlpack_with_numpy():
    source = aligned(64)
    shared = Tensor.from_dlpack(source)
    assert np.from_dlpack(shared).ctypes.data == source.ctypes.data
    assert Tensor.from_dlpack(shared) is shared and isinstance(shared, DLPackArray)


@pytest.mark.torch
def test_dlpack_to_torch():
    import torch

    exported = torch.from_dlpack(Tensor([1.5], dtype=DType.bfloat16, device=CPU()))
    assert (exported.dtype, exported.item()) == (torch.bfloat16, 1.5)


@pytest.mark.parametrize(
    ("mistake", "error_class", "message"),
    [
        (Tensor, TypeError, "either data or storage"),
        (lambda: Tensor(storage=A), TypeError, "must be a Buffer"),
        (lambda: Tensor(A, dtype=DType.int8), ValueError, "cast"),
        (lambda: Tensor(["1"]), TypeError, "must hold numbers"),
        (lambda: Tensor(np.array(["a"])), ValueError, "not a dtype"),
        (lambda: Tensor([np.nan], dtype=DType.int8), ValueError, "not finite"),
        (lambda: Tensor([1j], dtype=DType.float32), ValueError, "complex"),
        (lambda: Tensor(1, dtype=DType.float4_e2m1fn), TypeError, "8 bits"),
        (lambda: Tensor.from_dlpack([1]), TypeError, "needs an array"),
        (lambda: Tensor(A).item(), TypeError, "one element"),
        (lambda: len(Tensor(1)), TypeError, "rank-0"),
    ],
)
def test_mistakes(mistake, error_class, message):
    with pytest.raises(error_class, match=message):
        mistake()


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne"]
)
def test_operators_and_their_reflections(name):
    apply = getattr(operator, name)
    for lhs, rhs, want in [(Tensor(A), jnp.asarray(B), apply(A, B)), (B, Tensor(A), apply(B, A))]:
        result = apply(lhs, rhs)
        assert isinstance(result, Tensor)
        assert_same(result, want)


def test_other_operators():
    x, yes = Tensor(A), Tensor(A > 0)
    got = [-x, +x, abs(x), round(x), x**2, 2**x, x @ B, B @ x.T, *divmod(x, 2), *divmod(7, x)]
    want = [-A, A, abs(A), A.round(), A**2, 2**A, A @ B, B @ A.T, *divmod(A, 2), *divmod(7, A)]
    got += [~yes, yes & True, False | yes, yes ^ yes, Tensor(np.int32([7, -7])) // 2]
    want += [A <= 0, A > 0, A > 0, A > 9, np.float64([3, -4])]
    for result, wanted in zip(got, want, strict=True):
        assert_same(result, wanted)
    assert x != None and x not in [None, "x"]  # noqa: E711


def test_methods():
    x = Tensor(A)
    pairs = [
        (x.sum(0), A.sum(0, keepdims=True)),
        (x.prod(), A.prod(1, keepdims=True)),
        (x.mean(None), A.mean().reshape(1)),
        (x.max(0, keepdims=False), A.max(0)),
        (x.min(), A.min(1, keepdims=True)),
        (x.argmax(), A.argmax(1, keepdims=True)),
        (x.argmin(), A.argmin(1, keepdims=True)),
        (x.var(), A.var(1, keepdims=True)),
        (x.stdev(), A.std(1, keepdims=True)),
        (x.reshape([3, 2]).flatten().unsqueeze(0).squeeze(0), A.ravel()),
        (x.permute([1, 0]).transpose(0, 1).rebind(["a", 3]).broadcast_to([1, 2, 3]), A[None]),
        (x.split(2, 1)[1], A[:, 2:]),
        (x.clip(min=2, max=1), np.ones_like(A)),
        (x.cast(DType.int8), A.astype(np.int8)),
        (Tensor.arange(3), np.float32([0, 1, 2])),
        (Tensor.range_like(x.type), np.float32([[0, 1, 2]] * 2)),
        (Tensor.full([1], 3) + Tensor.ones_like(x) + Tensor.full_like(x.type, 2), A * 0 + 6),
    ]
    for got, want in pairs:
        assert_same(got, want)
    assert x.cast(x.dtype) is x.to(x.device) is x
    assert (x.rank, x.num_elements(), x.type) == (2, 6, TensorType(np.float32, [2, 3], x.device))
    with pytest.warns(DeprecationWarning):
        assert Tensor.constant(2).item() == 2


def test_python_protocols():
    x, seven = Tensor(A), Tensor([7], dtype=DType.int64)
    assert (len(x), [row.tolist() for row in x]) == (2, A.tolist())
    assert (int(seven), float(seven), complex(seven), range(9)[seven], f"{seven:03d}") == (
        7,
        7,
        7,
        7,
        "007",
    )
    assert bool(seven) and weakref.ref(x)() is copy.deepcopy(x) is x and len({x, copy.copy(x)}) == 2
    assert_same(pickle.loads(pickle.dumps(x.cast(DType.bfloat16))), A.astype(jnp.bfloat16))
    assert_same(np.exp(x), np.exp(A))
    assert_same(jnp.asarray(seven), np.int32([7]))


@pytest.mark.parametrize(
    ("values", "text"),
    [
        (np.float32(3.14159), "3.142"),
        (np.int32([1, 123456]), "[     1 123456]"),
        (np.zeros([0, 2], bool), "[]"),
        (np.arange(8, dtype="i4").reshape(2, 2, 2), "[0 1 | 4 5\n        2 3 | 6 7]"),
        (np.arange(2, dtype="i4").reshape(2, 1, 1, 1), "[0\n\n        1]"),
        (np.arange(1001, dtype="i4"), "[   0    1    2  ...  998  999 1000]"),
    ],
)
def test_repr(values, text):
    ending = f"dtype=DType.{values.dtype}, device=Device(type=cpu,id=0))"
    assert repr(Tensor(values, device=CPU())) == f"Tensor({text}, {ending}"


def test_defaults_nest_and_belong_to_one_thread():
    seen = []
    with default_dtype(DType.int8), default_device(CPU(1)):
        with defaults_like(TensorType(DType.bool, [], CPU(2))):
            assert defaults() == (DType.bool, CPU(2))
        thread = threading.Thread(target=lambda: seen.append(defaults()))
        thread.start()
        thread.join()
        assert {x.type for x in (Tensor([1]), Tensor.zeros([1]))} == {
            TensorType(np.int8, [1], CPU(1))
        }
    assert seen == [defaults()] and defaults()[0] is DType.float32


def test_buffer():
    buffer = Buffer.from_numpy(A)
    assert (buffer.shape, buffer.rank, buffer.num_elements, buffer.element_size) == (
        (2, 3),
        2,
        6,
        4,
    )
    assert (
        buffer.is_host
        and buffer.is_contiguous
        and buffer.contiguous() is buffer.to(CPU()) is buffer
    )
    assert buffer.to(CPU(1)).device == CPU(1) and buffer[1, 2].item() == -6.5
    assert_same(buffer.view(DType.uint8), A.view(np.uint8))
    assert_same(buffer.view(DType.int32, [6]), A.view(np.int32).ravel())
    assert_same(pickle.loads(pickle.dumps(Buffer.scalar(3, DType.int64))), np.int64(3))
    assert repr(buffer) == "maxjax.driver.Buffer(DType.float32, (2, 3), Device(type=cpu,id=0))"
    copied, tensor = Buffer.from_dlpack(buffer, copy=True), Tensor(storage=buffer)
    buffer.inplace_copy_from(Buffer.zeros([6], DType.float32, CPU(1)))
    tensor.driver_tensor[0] = 1
    assert (copied.tolist(), tensor.tolist()) == (A.tolist(), [[1, 1, 1], [0, 0, 0]])
    for wrong in (np.zeros(5, np.float32), np.zeros(6)):
        with pytest.raises(ValueError, match="src"):
            buffer.inplace_copy_from(wrong)
    with pytest.raises(ValueError, match="do not make"):
        buffer.view(DType.int64)


def test_tensor_is_a_pytree():
    x = Tensor(A)
    assert_same(jax.tree.map(np.asarray, x) + x, 2 * A)
    assert repr(jax.tree.map(lambda _: "leaf", x)) == "Tensor('leaf')"
