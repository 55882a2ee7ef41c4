"""Rules replace chains of nodes, and have their weights packed at load."""

import gc
import weakref

import numpy as np
import pytest
import scipy.special

import maxjax
from maxjax import DType, Graph, Tensor, nn
from maxjax import functional as F
from maxjax._graph.graph import frozen
from maxjax._ir.printing import listing
from maxjax._ir.rules import Rule
from maxjax._kit.layouts import Layout
from maxjax._kit.op import Op
from maxjax._kit.roles import Exact
from maxjax._kit.target import Target
from maxjax._passes.selecting import select_kernels
from maxjax.engine import _plan
from maxjax.engine._saving import container
from maxjax.ops._tuned.rules import RULES
from tests.support import compile_graph, tensor_type

pytestmark = pytest.mark.bulk

TYPES = tensor_type(DType.float32, [2, "q", "k"]), tensor_type(DType.float32, [2, "k", 3])


def attention(scores, values):
    return F.softmax(scores) @ values


@pytest.mark.parametrize(
    ("forward", "names"),
    [
        (attention, ["softmax_matmul"]),
        (lambda s, v: F.softmax(s, axis=1) @ v, ["softmax", "matmul"]),
        (lambda s, v: F.logsoftmax(s) @ v, ["logsoftmax", "matmul"]),
        (lambda s, v: (w := F.softmax(s), w @ v), ["softmax", "matmul"]),
    ],
)
def test_only_a_softmax_over_the_keys_that_nothing_else_reads_is_joined(forward, names):
    program = select_kernels(frozen(Graph("g", forward, TYPES)).program, RULES, Target())[0]
    assert [node.op.name for node in program.nodes] == names


def test_the_result_is_that_of_the_two_ops_at_any_size():
    model, rng = compile_graph(attention, *TYPES), np.random.default_rng(0)
    for queries, keys in [(20, 17), (5, 3), (7, 6), (2, 0)]:
        scores = 100 * rng.standard_normal((2, queries, keys), np.float32)
        values = rng.standard_normal((2, keys, 3), np.float32)
        scores[0, :, :1] = scores[1, 0] = -np.inf
        with np.errstate(invalid="ignore"):
            weights = scipy.special.softmax(scores.astype(np.float64), -1) if keys else scores
        np.testing.assert_allclose(model(scores, values)[0].to_numpy(), weights @ values, atol=1e-5)


@pytest.mark.parametrize("size", [1e-35, 3e38])
def test_softmax_times_values_keeps_their_range(size):
    scores, values = np.zeros((1, 16, 4096), "f4"), np.full((1, 4096, 2), size, "f4")
    scores[:, :8, 0] = 100
    model = compile_graph(
        lambda s, v: F.softmax(s) @ v, *(tensor_type("f4", x.shape) for x in (scores, values))
    )
    np.testing.assert_allclose(model(scores, values)[0], values[:, :16], rtol=1e-4)


class Backwards(Layout):
    def pack(self, weight):
        return weight.ravel()[::-1]

    def unpack(self, packed):
        return packed[::-1].reshape(self.shape)


def _times_backwards(x: Exact, packed: Exact, layout: Layout, is_transposed: bool):
    return x @ (layout.unpack(packed).T if is_transposed else layout.unpack(packed))


def _of_a_weight(site, lhs, rhs):
    if (weight := site.weight(rhs)) is None:
        return None
    layout = Backwards(weight.value.shape)
    packed = site.packed(weight.value, layout)
    return {"x": lhs, "packed": packed, "layout": layout, "is_transposed": weight.is_transposed}


PACKING = [Rule([F.matmul], _of_a_weight, Op(_times_backwards, "times_backwards"))]
W, X = np.arange(9, dtype="f4").reshape(3, 3), np.float32([[1, -2, 3]])
ROW = tensor_type("float32", [1, 3])


@pytest.fixture
def packing(monkeypatch):
    monkeypatch.setattr(_plan, "RULES", PACKING)


def test_a_shared_weight_is_packed_once_and_read_through_its_transpose():
    w = Tensor(W)
    program = frozen(Graph("g", lambda x: x @ w @ w.T @ x.T, [ROW])).program
    tuned, packings = select_kernels(program, PACKING, Target())
    assert len(packings) == 1 and listing(tuned, "g").splitlines()[1:] == [
        "  %1: float32[9] = constant",
        "  %2: float32[1, 3] = times_backwards(%0, %1, layout=Backwards(shape=(3, 3)), "
        "is_transposed=False)",
        "  %3: float32[1, 3] = times_backwards(%2, %1, layout=Backwards(shape=(3, 3)), "
        "is_transposed=True)",
        "  %4: float32[3, 1] = transpose(%0, axis_1=-1, axis_2=-2)",
        "  %5: float32[1, 1] = matmul(%3, %4)",
        "  return %5",
    ]


def layers(x, weights):
    return F.scan(lambda x, w: (x @ w, None), x, weights)[0]


@pytest.mark.parametrize(
    ("forward", "want", "shapes"),
    [
        (lambda x, w, ws: layers(x, ws), X @ W @ W.T, [(2, 9)]),
        (
            lambda x, w, ws: F.scan(lambda x, _: (layers(x @ w, ws), None), x, x)[0],
            X @ W @ W @ W.T,
            [(2, 9), (9,)],
        ),
        (
            lambda x, w, ws: F.cond(x[0, 0] > 0, [x.type], lambda: x @ w, lambda: -x)[0],
            X @ W,
            [(9,)],
        ),
        (
            lambda x, w, ws: F.cond(x[0, 0] > 0, [x.type], lambda: x @ w, lambda: w[:1])[0],
            X @ W,
            [(3, 3)],
        ),
        (lambda x, w, ws: F.scan(lambda w, x: (w + 1, x @ w), w, x)[1], X @ W, [(3, 3)]),
    ],
)
def test_branches_and_loops_get_their_weights_packed(packing, forward, want, shapes):
    w, ws = Tensor(W), Tensor(np.stack([W, W.T]))
    compiled = maxjax.compile(lambda x: forward(x, w, ws), ROW)
    assert sorted(x.shape for x in compiled.model._runner().arrays.values()) == shapes
    np.testing.assert_array_equal(compiled(X), want)
    np.testing.assert_array_equal(ws, [W, W.T])


class Product(nn.Module):
    def __init__(self):
        self.weight = Tensor(W) + 0

    def forward(self, x):
        return x @ self.weight


def test_a_packed_weight_is_the_only_copy_and_its_module_still_works(packing):
    module = Product()
    source = weakref.ref(module.weight._storage.value)
    with F.lazy():
        waiting = module.weight + 1
    first, second = module.compile(ROW), module.compile(ROW)
    (own,), (other,) = (x.model._runner().arrays.values() for x in (first, second))
    assert own.unsafe_buffer_pointer() == other.unsafe_buffer_pointer()
    np.testing.assert_array_equal(waiting, W + 1)
    del waiting
    assert source() is None and module.weight.real
    state = module.state_dict()
    np.testing.assert_array_equal(module(Tensor(X)), X @ W)
    module.weight[...] = 0
    np.testing.assert_array_equal(state["weight"], W)
    np.testing.assert_array_equal(first(X), X @ W)
    assert not module.compile(ROW)(X).to_numpy().any()


def test_a_file_does_not_depend_on_what_else_is_alive(packing, tmp_path):
    module = Product()
    compiled = module.compile(ROW)
    compiled.save(tmp_path / "before")
    del module
    gc.collect()
    compiled.save(tmp_path / "after")
    before, after = (container.read(tmp_path / name) for name in ("before", "after"))
    assert before.metadata == after.metadata and "backwards" not in after.metadata["model"]
    np.testing.assert_array_equal(after.array("weight", np.float32, (3, 3)), W)
