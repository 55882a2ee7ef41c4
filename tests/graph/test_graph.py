from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import Dim, DType, Graph, InferenceSession, MaxjaxError, Tensor, TensorType
from maxjax import functional as F
from maxjax.driver import CPU, Buffer
from maxjax.engine import TensorSpec
from maxjax.graph import BufferValue, TensorValue, Weight, ops
from tests.support import (
    assert_same,
    compile_graph,
    counting_compiles,
    needing_torch,
    tensor_type,
    torch_tensor,
)

pytestmark = pytest.mark.bulk

A = np.float32([[1, 0, 3], [0, 5, 6]])
ROWS = tensor_type(DType.float32, ["n", 3])
VECTOR = tensor_type(DType.float32, ["n"])


def test_what_calls_give_inside_a_graph():
    with Graph("kinds", input_types=[ROWS, ROWS.as_buffer()]) as graph:
        x, buffer = graph.inputs
        assert Graph.current is graph and F.in_graph_context()
        assert x.tensor is x and buffer.buffer.type == ROWS.as_buffer() and buffer.shape == x.shape
        assert all(
            type(y) is TensorValue for y in (x + 1, ops.relu(x), buffer[0], x.transpose(0, 1))
        )
        assert all(
            type(y) is Tensor and not y.real for y in (F.relu(x), Tensor([1]), F.relu(jnp.ones(1)))
        )
        assert isinstance(jax.jit(F.relu)(A), jax.Array) and type(buffer) is BufferValue
        graph.output(x.T, x.shape[0], ops.shape_to_tensor(x.shape), ops.split(x, [1, 2], 1)[1])
    assert graph.output_types[0] == tensor_type(DType.float32, [3, "n"])
    results = InferenceSession().load(graph)(A, A)
    assert [x.tolist() for x in results] == [A.T.tolist(), 2, [2, 3], A[:, 1:].tolist()]


@pytest.mark.parametrize("host", [np.array, needing_torch(torch_tensor)])
def test_one_model_serves_every_size_and_compiles_each_once(host):
    model = compile_graph(lambda x: F.sum(x, 0) / (x.shape[0] + 1), ROWS)
    for rows in (0, 1, 2):
        assert_same(model(A[:rows])[0], A[:rows].sum(0, keepdims=True) / (rows + 1))
    inputs = [
        Tensor(A),
        jnp.asarray(A),
        Buffer.from_numpy(A).to(ROWS.device),
        host(A.T.copy()).T,
    ]
    with counting_compiles() as compiles:
        results = [model(input0=x)[0] for x in inputs]
    assert compiles == []
    for result in results:
        assert_same(result, A.sum(0, keepdims=True) / 3)


def test_scalars_and_jax_integers_are_inputs():
    model = compile_graph(lambda i: i + 2**40, tensor_type(DType.int64, []))
    assert [model(i)[0].item() for i in (1, np.int8(1), jnp.int32(1))] == [2**40 + 1] * 3
    with pytest.raises(ValueError, match=r"must be int64, got 1\.5"):
        model(1.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([A], "takes 2 inputs, got 1"),
        ([A, A], r"input 1 must have shape \[n \+ 1\], got \[2, 3\]"),
        ([A, A[0, :2]], r"\[n \+ 1\] with n = 2, got \[2\]"),
        ([A.astype("f8"), A[0]], "input 0 must be float32, got float64"),
        ([A.tolist(), A[0]], "got list"),
        ([Tensor(A, device=CPU(1)), A[0]], "but is on cpu:1"),
    ],
)
def test_inputs_are_checked(arguments, message):
    model = compile_graph(lambda x, y: x, ROWS, tensor_type(DType.float32, [Dim("n") + 1]))
    with pytest.raises(ValueError, match=message):
        model.execute(*arguments)


def test_metadata():
    session = InferenceSession([CPU(1), CPU(1)])
    model = session.load(Graph("g", F.argmax, [TensorType(DType.float32, ["n", 3], CPU(1))]))
    assert session.devices == [CPU(1), CPU()]
    assert model.input_metadata == [TensorSpec("input0", DType.float32, [None, 3])]
    assert model.output_metadata == [TensorSpec("output0", DType.int64, [None, 1])]
    assert model.devices == model.input_devices == model.output_devices == [model(A)[0].device]
    assert "'g'" in repr(model)


@pytest.mark.parametrize(
    "in_bfloat16",
    [lambda x: np.array(x, jnp.bfloat16), needing_torch(lambda x: torch_tensor(x).bfloat16())],
    ids=["numpy", "torch"],
)
def test_weights(in_bfloat16):
    scale = Weight("scale", DType.bfloat16, [3], ROWS.device)
    shift = TensorType(DType.float32, [3], CPU(1))
    graph = Graph(
        "g", lambda x: x * scale + F.constant_external("shift", shift).to(x.device), [ROWS]
    )
    weights = {
        "scale": in_bfloat16([1, 2, 3]),
        "shift": np.ones(6, "f4")[::2],
    }
    model = InferenceSession().load(graph, weights_registry=weights)
    weights["shift"][:] = 9
    assert_same(model(A)[0], A * np.float32([1, 2, 3]) + 1)
    assert len(model._plan.schedule.stages) == 1 and "'scale'" in repr(scale)
    for registry, message in [
        ({"scales": 0}, "'scale' is missing.*\n.*match no parameter: 'scales'"),
        ({**weights, "scale": A[0]}, r"is float32\[3\], which .* parameter of bfloat16\[3\]"),
        ({**weights, "scale": [1, 2, 3]}, "must be an array"),
    ]:
        with pytest.raises(MaxjaxError, match=message):
            InferenceSession().load(graph, weights_registry=registry)


def test_constants_are_those_of_the_time_of_recording():
    small, large = np.ones(3, np.float32), np.ones([100, 3], np.float32)
    graph = Graph("g", lambda x: x + small + F.sum(x[0] * large, 0), [ROWS])
    small[:] = large[:] = 0
    assert_same(InferenceSession().load(graph)(A)[0], A + 1 + 100 * A[0])


def test_rebind_is_checked_when_the_model_runs():
    def forward(x, y):
        total = x + F.rebind(y, x.shape, "x and y differ")
        renamed = total.rebind(["k"])
        return F.broadcast_to(renamed, [2, "k"])

    model = compile_graph(forward, VECTOR, tensor_type(DType.float32, ["m"]))
    assert_same(model(A[0], A[1])[0], np.stack([A.sum(0)] * 2))
    with pytest.raises(ValueError, match="x and y differ"):
        model(A[0], A[1, :2])


def test_sizes_that_depend_on_data_cut_the_graph_and_keep_stores():
    def forward(x, seen):
        seen[0] = seen[0] + 1
        found = F.nonzero(x, "count")[:, 0]
        repeated = F.repeat_interleave(F.gather(x, found, 0), found, 0, "total")
        seen[1] = F.cast(repeated.shape[0], DType.float32)
        return F.concat([repeated, F.arange(0, F.sum(x)[0], 2, "steps")])

    model, seen = (
        compile_graph(forward, VECTOR, tensor_type(DType.float32, [2]).as_buffer()),
        Tensor.zeros([2]),
    )
    assert model(A[0], seen)[0].tolist() == [3, 3, 0, 2]
    assert model(np.zeros(2, np.float32), seen)[0].tolist() == []
    assert model(A[1], seen)[0].tolist() == [5, 6, 6, 0, 2, 4, 6, 8, 10]
    assert seen.tolist() == [3, 3]


def test_index_checks_can_be_dropped():
    types = VECTOR, tensor_type(DType.int64, [1])
    with pytest.raises(IndexError, match="gather: indices holds 3"):
        compile_graph(lambda x, i: F.gather(x, i, 0), *types)(A[0], np.array([3]))
    unchecked = compile_graph(lambda x, i: F.gather(x, i, 0), *types, check_indices=False)
    assert_same(unchecked(A[0], np.array([3]))[0], np.float32([np.nan]))


def test_printing():
    def forward(x, buffer):
        found = F.nonzero(
            x * Weight("w", DType.float32, [], CPU()) + Tensor(jnp.ones(1), device=CPU()), "k"
        )
        buffer[0] = F.cast(x.shape[0], DType.float32)
        return F.pad(found, [1, 0, 0, 0], "edge").to(CPU(1))

    types = [
        TensorType(DType.float32, ["n"], CPU()),
        TensorType(DType.float32, [2], CPU()).as_buffer(),
    ]
    text = str(Graph("demo", forward, types))
    assert text.startswith("graph demo(%0: float32[n] on cpu:0, %1: buffer float32[2] on cpu:0):")
    for part in (
        "= weight('w')",
        "= constant",
        "dim k = %",
        "cast(n, dtype=float32)",
        "mode='edge'",
        "int64[k + 1, 1] on cpu:1",
    ):
        assert part in text


def test_threads_build_and_run_at_once():
    shared = compile_graph(lambda b: F.buffer_store(b, b[...] + 1), VECTOR.as_buffer())

    def work(scale):
        own = Tensor.zeros([2])
        with Graph("own", input_types=[VECTOR]) as graph:
            for _ in range(50):
                shared(own)
            graph.output(graph.inputs[0] * scale)
        return InferenceSession().load(graph)(own)[0].tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[50 * scale] * 2 for scale in range(4)]


def _twice(graph):
    graph.output()
    graph.output()


@pytest.mark.parametrize(
    ("mistake", "error_class", "message"),
    [
        (lambda g, x: F.relu(x).item(), TypeError, "symbolic"),
        (lambda g, x: bool(x > 0), TypeError, "neither true nor false"),
        (lambda g, x: list(x), TypeError, "cannot be iterated"),
        (lambda g, x: hash(x), TypeError, "unhashable"),
        (lambda g, x: x.buffer, TypeError, "not a BufferValue"),
        (lambda g, x: ops.buffer_create(x.type).tensor, TypeError, "not a TensorValue"),
        (lambda g, x: TensorValue(A), TypeError, "ops.constant"),
        (lambda g, x: ops.max(x, x, axis=0), ValueError, "not both"),
        (
            lambda g, x: Graph("other", lambda: x + 1),
            ValueError,
            "graph 'g' is used in the graph 'other'",
        ),
        (lambda g, x: g.output_types, TypeError, "not finished"),
        (lambda g, x: g.output([x]), TypeError, "each value by itself"),
        (lambda g, x: g.output(None), TypeError, "output 0"),
        (lambda g, x: _twice(g), TypeError, "twice"),
        (lambda g, x: F.constant_external("w", x.type), ValueError, "static shape"),
        (
            lambda g, x: [F.constant_external("w", tensor_type(d, [])) for d in "if"],
            ValueError,
            "another type",
        ),
        (
            lambda g, x: [g.add_weight(Weight("w", "f", [], CPU())) for _ in "ab"],
            ValueError,
            "another weight",
        ),
        (lambda g, x: Graph("h", [ROWS]), TypeError, "input_types="),
        (lambda g, x: Graph("h", input_types=ROWS), TypeError, "list of types"),
        (lambda g, x: Graph("h", input_types=[A]), TypeError, "must be a TensorType"),
        (
            lambda g, x: InferenceSession().load(
                Graph("h", F.relu, [tensor_type("f", [Dim("a") * 2])])
            ),
            ValueError,
            "only within",
        ),
    ],
)
def test_mistakes(mistake, error_class, message):
    with Graph("g", input_types=[ROWS]) as graph, pytest.raises(error_class, match=message):
        mistake(graph, graph.inputs[0])


def test_some_things_need_a_graph():
    with pytest.raises(LookupError):
        _ = Graph.current
    with pytest.raises(ValueError, match="the weight 'w' needs a current graph"):
        Weight("w", DType.float32, [1], CPU()) + 1
    with pytest.raises(TypeError, match=r"cannot run under jax\.jit"):
        jax.jit(compile_graph(F.relu, ROWS).execute)(A)
