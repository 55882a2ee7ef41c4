import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import DType, Graph, InferenceSession, Tensor
from maxjax import functional as F
from maxjax.driver import Buffer
from maxjax.graph import ops
from tests.support import assert_matches, assert_refuses, assert_same, compile_graph, tensor_type

A = np.arange(12, dtype=np.float32).reshape(4, 3)
ROWS = tensor_type(DType.float32, ["n", 3]).as_buffer()
INDEX = tensor_type(DType.int64, [])


def address(tensor):
    return jax.tree.leaves(tensor._storage.value)[0].unsafe_buffer_pointer()


@pytest.mark.parametrize(
    "index", [np.s_[1], np.s_[-3:, 1:], np.s_[::2, -1], np.s_[3:0:-2], np.s_[..., 0], np.s_[2:2]]
)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_store_is_numpys_assignment(index, dtype):
    def call(x, source):
        x = Tensor(x)
        F.buffer_store_slice(x, source, index)
        return x

    want = A.astype(dtype)
    want[index] = source = -1 - want[index]
    modes = ("tensor", "lazy", "graph")
    assert_matches(call, [A.astype(dtype), source], want, modes, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [DType.float32, DType.bfloat16, DType.float8_e4m3fn])
def test_stores_reuse_the_memory(dtype):
    x, row = Tensor.zeros([64, 64], dtype=dtype), Tensor.ones([64], dtype=dtype)
    model = compile_graph(
        lambda b, v, i: F.buffer_store_slice(b, v, [i]), x.type.as_buffer(), row.type, INDEX
    )
    x[0] = row
    first = address(x)
    x[1] = x[0]
    model(x, row, 2)
    F.functional(lambda: F.buffer_store_slice(x, row, [3]))()
    assert address(x) == first
    assert x.cast(DType.float32).sum(None).item() == 4 * 64


def _captured(x):
    model = InferenceSession().load(Graph("capture", lambda: x + 0))
    return lambda: model()[0]


def _weight(x):
    graph = Graph("weight", lambda: F.constant_external("w", x.type))
    model = InferenceSession().load(graph, weights_registry={"w": x})
    return lambda: model()[0]


def _lazy(x):
    with F.lazy():
        return x + 0


@pytest.mark.parametrize(
    "take",
    [
        np.asarray,
        jnp.asarray,
        jax.dlpack.from_dlpack,
        Tensor,
        lambda x: jax.tree.leaves(x)[0],
        lambda x: F.transfer_to(x, x.device),
        lambda x: x[...],
        lambda x: x.reshape(x.shape),
        lambda x: x.driver_tensor.copy(),
        lambda x: compile_graph(lambda y: y, x.type)(x)[0],
        _captured,
        _weight,
        _lazy,
    ],
)
def test_a_store_harms_no_other_live_value(take):
    x = Tensor(A)
    x[0, 0] = 0
    earlier = take(x)
    x[1] = -1
    compile_graph(lambda b: F.buffer_store(b, b[...] * 2), ROWS)(x)
    assert_same(earlier() if callable(earlier) else earlier, A)
    assert x[1].tolist() == [-2] * 3


@pytest.mark.parametrize("wrap", [Tensor, Tensor.from_dlpack, Buffer.from_dlpack])
@pytest.mark.parametrize("source", [np.array, jnp.array])
def test_a_store_never_reaches_the_users_array(wrap, source):
    array = source(A)
    wrapped = wrap(array)
    wrapped[0] = 7
    assert_same(array, A)
    assert wrapped.tolist()[0] == [7] * 3


def test_a_tensor_may_be_its_own_source():
    x = Tensor(A)
    F.buffer_store(x, x)
    doubled = compile_graph(lambda b, t: (F.buffer_store(b, t + t), t)[1], ROWS, ROWS.as_tensor())
    assert_same(doubled(x, x)[0], A)
    assert_same(x, 2 * A)


def test_reads_in_a_graph_see_stores_in_program_order():
    def forward(buffer):
        before = ops.buffer_load(buffer)
        buffer[0] = 7
        scratch = ops.buffer_create(buffer.type)
        ops.buffer_store(scratch, F.add(buffer, 1))
        return before, scratch[0], buffer

    x = Buffer.from_numpy(A).to(ROWS.device)
    before, first_row, after = compile_graph(forward, ROWS)(x)
    want = np.concatenate([np.full([1, 3], 7, "f4"), A[1:]])
    assert_same(x, want)
    x[1] = 0
    assert (before.tolist(), first_row.tolist(), after.tolist()) == (
        A.tolist(),
        [8] * 3,
        want.tolist(),
    )


@pytest.mark.parametrize(
    "index", [lambda i: i, lambda i: slice(i, i + 1), lambda i: slice(i, i + 1, 2)]
)
def test_a_bad_store_writes_nothing_and_stops_later_ones(index):
    def forward(buffer, i):
        buffer[0] = -1
        F.buffer_store_slice(buffer, np.full(3 if index(i) is i else (1, 3), -2), [index(i)])
        buffer[1] = -3

    model, x = compile_graph(forward, ROWS, INDEX), Tensor(A)
    with pytest.raises(IndexError, match="out of range for axis 0 of size 4"):
        model(x, 4)
    assert x[:, 0].tolist() == [-1, 3, 6, 9]
    model(x, 3)
    assert x[:, 0].tolist() == [-1, -3, 6, -2]
    x = Tensor(A)
    compile_graph(forward, ROWS, INDEX, check_indices=False)(x, 4)
    assert x[:, 0].tolist() == [-1, -3, 6, 9]


def test_a_refused_eager_store_loses_nothing():
    x = Tensor(A)
    for index in (4, slice(2, 5), Tensor(-5, dtype=DType.int32)):
        with pytest.raises(IndexError):
            x[index] = 0
    assert_same(x, A)


@pytest.mark.parametrize(
    ("store", "error_class", "message"),
    [
        (lambda x: F.buffer_store(Tensor(x), x[0]), ValueError, r"must have shape \[4, 3\]"),
        (lambda x: F.buffer_store(Tensor(x), F.cast(x, DType.int8)), ValueError, "source is int8"),
        (lambda x: F.buffer_store_slice(Tensor(x), x, [None]), ValueError, "None"),
        (
            lambda x: F.buffer_store(jnp.asarray(A), x),
            TypeError,
            "jax.Array.*\nWrap it in a Tensor",
        ),
    ],
)
def test_mistakes(store, error_class, message):
    assert_refuses(store, [A], error_class, message)


def test_a_graph_stores_only_into_its_own_buffers():
    outside = Tensor(A)
    with pytest.raises(TypeError, match="BufferType"):
        compile_graph(lambda x: F.buffer_store(x, x), outside.type)
    with pytest.raises(TypeError, match="comes from outside"):
        compile_graph(lambda x: F.buffer_store(outside, x), outside.type)
    model = compile_graph(lambda a, b: (F.buffer_store(a, b), F.buffer_store(b, a))[0], ROWS, ROWS)
    with pytest.raises(TypeError, match="one buffer"):
        model(outside, outside)
    with pytest.raises(ValueError, match="must be a Buffer or a Tensor"):
        model(A, outside)
    assert_same(outside, A)


def test_under_a_transform_a_store_changes_only_that_traces_tensor():
    def put(x, i):
        x[i] = x[0] * 2
        return x

    x, want = Tensor(A), A.copy()
    want[2] = 2 * A[0]
    assert_same(jax.jit(put)(x, 2), want)
    assert_same(jax.jit(put)(x, 9), A)
    assert_same(jax.vmap(put, (None, 0))(x, jnp.array([2])), want[None])
    gradient = jax.grad(lambda x: jnp.asarray(put(x, 2)).sum())(x)
    assert_same(gradient, np.float32([[3] * 3, [1] * 3, [0] * 3, [1] * 3]))
    for transform in (jax.jit, jax.grad):
        with pytest.raises(TypeError, match="outside this JAX transform"):
            transform(lambda y: put(x, 1))(1.0)
    assert_same(x, A)
