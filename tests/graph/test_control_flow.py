import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import Dim, DType, Graph, InferenceSession, Tensor
from maxjax import functional as F
from maxjax.driver import CPU
from maxjax.graph import TensorValue, Weight, ops
from tests.support import (
    assert_matches,
    assert_refuses,
    assert_same,
    compile_graph,
    counting_compiles,
    tensor_type,
)

pytestmark = pytest.mark.bulk

A = np.float32([1, -2, 3])
VECTOR = tensor_type(DType.float32, ["n"])
FLAG = tensor_type(DType.bool, [])
INDEX = tensor_type(DType.int64, [])
RECORDED = ("tensor", "lazy", "graph")


@pytest.mark.parametrize("flag", [True, False])
def test_cond(flag):
    def call(pred, x):
        types = [tensor_type(DType.float32, [3]), tensor_type(DType.int64, [1])]
        return F.cond(pred, types, lambda: (x * 2, F.argmax(x)), lambda: (x, F.argmin(x)))

    assert_matches(call, [flag, A], [A * 2, np.int64([2])] if flag else [A, np.int64([1])])


def test_nested_loops_and_branches():
    def collatz(start):
        def step(x, count):
            kind = [tensor_type(DType.int64, [])]
            return *F.cond(
                x % 2 == 0, kind, lambda: F.floor_div(x, 2), lambda: 3 * x + 1
            ), count + 1

        return F.while_loop([start, 0], lambda x, _: x != 1, step)

    assert_matches(collatz, [27], [np.int64(1), np.int64(111)])


def test_only_the_branch_that_runs_stores():
    def forward(pred, a, b):
        F.cond(pred, None, lambda: F.buffer_store(a, a[...] + b[...]), lambda: b.__setitem__(0, 9))
        return a[...] * 1

    model = compile_graph(forward, FLAG, VECTOR.as_buffer(), VECTOR.as_buffer())
    for run in (lambda *xs: model(*xs)[0], forward):
        a, b = Tensor(A), Tensor(A)
        assert_same(run(True, a, b), 2 * A)
        assert_same(run(False, a, b), 2 * A)
        assert (a.tolist(), b.tolist()) == ([2, -4, 6], [9, -2, 3])


@pytest.mark.parametrize("dtype", [DType.float32, DType.bfloat16])
def test_a_loop_carries_its_stores(dtype):
    def fibonacci(buffer, stop):
        first = TensorValue(F.transfer_to(buffer, buffer.device))

        def body(i):
            assert isinstance(i, TensorValue)
            buffer[i] = buffer[i - 1] + buffer[i - 2] + first[-1]
            return i + 1

        return ops.while_loop(2, lambda i: i < stop, body)

    model = compile_graph(fibonacci, tensor_type(dtype, ["n"]).as_buffer(), INDEX)
    x = Tensor([1, 1, 0, 0, 0, 0], dtype=dtype)
    assert model(x, 6)[0].item() == 6 and x.tolist() == [1, 1, 2, 3, 5, 8]
    x = Tensor([1, 1, 0, 0, 0, 0], dtype=dtype)
    with pytest.raises(IndexError, match="index 6 is out of range"):
        model(x, 2**60)  # the failed check ends the loop
    assert x.tolist() == [1, 1, 2, 3, 5, 8]


def test_a_check_counts_only_in_the_branch_that_runs():
    def call(pred, x, i):
        return F.cond(pred, [x[0].type], lambda: x[i], lambda: x[0])

    assert_matches(call, [False, A, 7], A[0], RECORDED)
    assert_refuses(call, [True, A, 7], IndexError, "index 7", RECORDED)


def test_named_dims_and_weights_reach_a_branch():
    weight = Weight("w", DType.float32, [], VECTOR.device)
    big = np.ones(100, np.float32)

    def forward(pred, x):
        longer = tensor_type(DType.float32, [Dim("n") + 1])
        return ops.cond(
            pred,
            [longer],
            lambda: F.pad(x * weight, [0, 1]),
            lambda: F.full(longer.shape, 1) * F.sum(big),
        )

    model = InferenceSession().load(
        Graph("g", forward, [FLAG, VECTOR]), weights_registry={"w": np.float32(2)}
    )
    assert (model(True, A)[0].tolist(), model(False, A[:1])[0].tolist()) == (
        [2, -4, 6, 0],
        [100, 100],
    )


def test_an_eager_branch_compiles_once_and_has_gradients():
    def call(x):
        return F.cond(x.sum() > 0, [x.type], lambda: x * x, lambda: -x)[0]

    call(Tensor(A))
    with counting_compiles() as compiles:
        assert_same(call(Tensor(-A)), A)
    assert compiles == []
    assert_same(jax.grad(lambda x: jnp.asarray(call(x)).sum())(Tensor(A)), 2 * A)


def test_print_runs_in_order_and_keeps_its_label_as_text(capfd):
    def forward(x):
        x.print("{x} 100%")
        ops.while_loop(0, lambda i: i < 2, lambda i: (ops.print(i, "i"), i + 1)[1])
        ops.print("done")

    model = compile_graph(forward, VECTOR)
    assert capfd.readouterr().out == ""
    model(A)
    with F.lazy():
        ops.print(Tensor(1) + 1)
    jax.effects_barrier()
    assert (
        capfd.readouterr().out
        == "{x} 100% = [ 1. -2.  3.]\ni = 0\ni = 1\ndone\ndebug_tensor = 2.0\n"
    )


def test_subgraphs():
    def layer(x, calls):
        calls[...] = calls[...] + 1
        kept = F.gather(x, F.nonzero(x > 0, "kept")[:, 0], 0)
        return F.concat([kept * F.constant_external("w", tensor_type(DType.float32, [])), -one])

    one, counter = Tensor([1]), tensor_type(DType.int32, []).as_buffer()
    with Graph("main", input_types=[VECTOR, counter]) as graph:
        x, calls = graph.inputs
        sub = graph.add_subgraph("layer", layer, [tensor_type(DType.float32, ["m"]), counter])
        for prefix in ("a.", "b."):
            (x,) = ops.call(sub, x, calls, prefix=prefix)
        with pytest.raises(ValueError, match="takes 2 inputs"):
            ops.call(sub, x)
        with pytest.raises(ValueError, match="input 0 of 'layer' must be"):
            ops.call(sub, x.unsqueeze(0), calls)
        graph.output(x)
    model = InferenceSession().load(
        graph, weights_registry={"a.w": np.float32(2), "b.w": np.float32(5)}
    )
    calls = Tensor(0, dtype=DType.int32)
    assert (model(A, calls)[0].tolist(), calls.item()) == ([10, 30, -1], 2)


def _leak(x):
    kept = []
    F.cond(True, None, lambda: kept.append(x + 1), lambda: None)
    return kept[0] + 1


@pytest.mark.parametrize(
    ("mistake", "error_class", "message"),
    [
        (lambda x: F.cond(x, None, list, list), ValueError, "pred must be a bool"),
        (
            lambda x: F.cond(True, [x.type], lambda: x, lambda: x[0]),
            TypeError,
            r"else_fn must return float32\[3\]",
        ),
        (lambda x: F.cond(True, None, x, x), TypeError, "must be a function"),
        (lambda x: F.cond(True, None, lambda: x.to(CPU(1)), list), RuntimeError, "one device"),
        (
            lambda x: F.cond(True, None, lambda: F.nonzero(x, "k"), list),
            RuntimeError,
            "depends on data",
        ),
        (lambda x: F.while_loop([], list, list), ValueError, "at least one"),
        (lambda x: F.while_loop(x, lambda y: None, list), TypeError, "one bool"),
        (
            lambda x: F.while_loop(x, lambda y: False, lambda y: y > 0),
            TypeError,
            "body must return",
        ),
        (
            lambda x: F.while_loop(ops.buffer_create(x.type), list, list),
            NotImplementedError,
            "buffer",
        ),
        (_leak, ValueError, "cond, while_loop or scan"),
    ],
)
def test_mistakes(mistake, error_class, message):
    assert_refuses(mistake, [A], error_class, message, RECORDED)
