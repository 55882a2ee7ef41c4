"""Each call that `rowwise=` lets the pass cut into rows must give what it gives whole.

The samples' operands get the batch in every way, and `axis` takes every value. Recording a call
tells whether the pass would cut it, and all such calls of a sample are compiled as one graph.
"""

import functools
import inspect
import itertools
import math

import jax
import numpy as np
import pytest

from maxjax import Graph, InferenceSession, MaxjaxError, Tensor
from maxjax import functional as F
from maxjax._graph.graph import frozen
from maxjax._kit.op import ops_by_id
from maxjax._passes import batching
from tests.ops.samples import KEY, POSITIVE, X, real
from tests.padding import test_every_op as every_op
from tests.support import as_list, assert_same, tensor_type

pytestmark = [pytest.mark.bulk, pytest.mark.exhaustive]

ROWS = 4
CUBE = real(3, 3, 3)

# Calls that take sizes from the batch, or that name axes in other ways than by `axis`.
SAMPLES = every_op.SAMPLES | {
    "concat": (lambda x, y, axis=0: F.concat([x, y], axis), X, X),
    "stack": (lambda x, y, axis=0: F.stack([x, y], axis), X, X),
    "reshape": (lambda x: F.reshape(x, [x.shape[0], -1]), CUBE),
    "broadcast_to": (lambda x, y: F.broadcast_to(x, y.shape), real(1, 3), X),
    "flatten": (lambda x: F.flatten(x, 1), CUBE),
    "transpose": (lambda x, axis=0: F.transpose(x, axis, -1), CUBE),
    "full": (lambda x: F.full(x.shape, 2.0), X),
    "mul/widened": (lambda x: x.cast("float16") * 1e5, X / 9),
    "pow/half": (lambda x: x**0.5, POSITIVE),
    "split/by size": (lambda x, axis=0: F.split(x, 2, axis), X),
    "split/named": (lambda x, axis=0: F.split(x, [x.shape[axis]], axis), X),
    "chunk/whole": (lambda x, axis=0: F.chunk(x, 1, axis), X),
    "tensordot/first": (lambda x, y: F.tensordot(x, y, ([0], [0])), X, X),
    "tensordot/last": (lambda x, y: F.tensordot(x, y, ([-1], [-1])), X, X),
    "matmul/softmax": (lambda x, y: F.softmax(x) @ y, real(1, 16, 16), real(1, 16, 2)),
    "matmul/attention": (lambda x: F.softmax(x @ x.transpose(2, 3)) @ x, real(1, 2, 3, 4)),
    "from_jax/rule": (F.from_jax(jax.nn.softplus), X),
    "from_jax/rows": (F.from_jax(lambda x, i: x[i]), X, np.array([1, -1, 5])),
    "from_jax/columns": (F.from_jax(lambda x, i: x[:, i]), X, np.array([1, -1, 5])),
    "slice_tensor/columns": (lambda x: x[:, ::-1], X),
    "slice_tensor/reversed": (lambda x: x[::-1], X),
    "slice_tensor/by the batch": (lambda x: x[:, x.shape[0] - 1], real(2, ROWS)),
    "slice_tensor/weight": (lambda x, w: x + w[: x.shape[0]], X, real(ROWS, 3)),
}

# No call records it. A pass puts it into the graphs of the calls above.
STAND_INS = {"copy"}


@pytest.fixture(autouse=True)
def _a_part_is_one_row(monkeypatch):
    monkeypatch.setattr(batching, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(batching, "_CACHED_BYTES", 0)


def shapes_of(x):
    """Returns an operand's own shape, and those with the batch in place of some leading axes."""
    batched = [] if x is KEY else [("n", *x.shape[start:]) for start in range(x.ndim + 1)]
    return [x.shape, *batched]


def options_of(name, function, rank):
    """Returns the keywords to try: each `axis`, if the sample lets it be chosen."""
    parameters = inspect.signature(function).parameters
    if "changes" in parameters:
        parameters = inspect.signature(getattr(F, name.split("/")[0])).parameters
    return [{}, *({"axis": axis} for axis in range(-rank, rank) if "axis" in parameters)]


@functools.cache
def calls_that_are_cut(name):
    """Returns the function, the input types and the program of each."""
    function, *operands = SAMPLES[name]
    operands = [x if x is KEY else np.asarray(x) for x in operands]
    calls = []
    for shapes in itertools.product(*map(shapes_of, operands)):
        if not any("n" in shape for shape in shapes):
            continue
        types = [tensor_type(x.dtype, shape) for x, shape in zip(operands, shapes, strict=True)]
        for options in options_of(name, function, max(map(len, shapes))):
            call = functools.partial(function, **options)
            try:
                graph = Graph("call", lambda *xs, call=call: call(*map(Tensor, xs)), types)
            except (MaxjaxError, IndexError):  # the latter from a sample's own x.shape[0]
                continue
            program = frozen(graph).program
            if batching.split_batch(program, {"n": ROWS}, ()) is not program:
                calls.append((call, types, program))
    return calls


@pytest.mark.parametrize("name", SAMPLES)
def test_rows_apart_give_what_they_give_together(name, monkeypatch):
    if not (calls := calls_that_are_cut(name)):
        return
    rng = np.random.default_rng(0)
    # Drawn from the sample's own values, which are in the op's domain.
    arrays = [
        rng.choice(np.ravel(x), [ROWS if dim == "n" else int(dim) for dim in type.shape])
        for _, types, _ in calls
        for x, type in zip(SAMPLES[name][1:], types, strict=True)
    ]

    def forward(*values):
        tensors = map(Tensor, values)
        return [y for f, types, _ in calls for y in as_list(f(*(next(tensors) for _ in types)))]

    def run():
        graph = Graph("calls", forward, [type for _, types, _ in calls for type in types])
        return InferenceSession(check_indices=False).load(graph)(*arrays)

    loops, loop = [], jax.lax.fori_loop
    monkeypatch.setattr(jax.lax, "fori_loop", lambda *args: loops.append(args[1]) or loop(*args))
    apart = run()
    assert loops == [ROWS]
    monkeypatch.setattr(batching, "_CACHED_BYTES", math.inf)
    labels = [
        f"{[type.shape for type in types]}, {call.keywords}"
        for call, types, program in calls
        for _ in program.outputs
    ]
    for got, want, label in zip(apart, run(), labels, strict=True):
        assert_same(got, want, where=label)
    assert loops == [ROWS]


def test_every_declaration_is_tried():
    programs = (program for name in SAMPLES for *_, program in calls_that_are_cut(name))
    tried = {node.op.id for program in programs for node in program.nodes if "n" in node.names}
    declared = {
        id
        for id, op in ops_by_id.items()
        if op.rowwise and op.function.__module__.startswith("maxjax.")
    }
    assert declared - tried <= STAND_INS
