"""Each op runs inside a bucket, with poison in the padding, and must give its eager result."""

import itertools

import numpy as np
import pytest

from maxjax import DType, Graph, InferenceSession, MaxjaxError, Tensor, TensorType, nn
from maxjax import functional as F
from maxjax._graph.graph import frozen
from maxjax._kit.traits import Parallel
from maxjax._types.dim import names_in
from tests.ops import samples
from tests.ops.samples import KEY, real
from tests.support import as_list, assert_same

pytestmark = pytest.mark.bulk

# These are written with jax.vmap. A collective in a graph runs between its programs.
MAPPED = {
    "allreduce_sum",
    "allgather",
    "reduce_scatter",
    "distributed_broadcast",
    "allreduce",
    "allreduce/prod",
    "all_to_all",
    "collective_permute",
    "distributed_scatter",
    "shard_and_stack",
}
SAMPLES = {
    name: sample
    for name, sample in (samples.DIFFERENTIABLE | samples.NOT_DIFFERENTIABLE).items()
    if name not in MAPPED
}


def with_names(function, operands):
    """Returns a graph in which as many of the operands' sizes as possible are named."""
    sizes = sorted({size for x in operands for size in x.shape} - {1})
    for count in range(len(sizes), -1, -1):
        for named in itertools.combinations(sizes, count):
            shapes = (
                [f"n{n}" if n in named and x is not KEY else n for n in x.shape] for x in operands
            )
            types = [TensorType(x.dtype, shape) for x, shape in zip(operands, shapes, strict=True)]
            try:
                return Graph("sample", lambda *xs: function(*map(Tensor, xs)), types)
            except MaxjaxError:
                continue
    raise AssertionError("not even static sizes work")


def in_a_bucket(graph, operands):
    """Returns a model whose buckets exceed the operands, and the names of their sizes."""
    sizes = {
        str(dim): size
        for value, x in zip(graph.inputs, operands, strict=True)
        for dim, size in zip(value.shape, x.shape, strict=True)
        if names_in([dim])
    }
    # Buckets that are odd and unlike each other, so that no two derived sizes agree by luck.
    buckets = {name: [size + 3 + i] for i, (name, size) in enumerate(sizes.items())}
    return InferenceSession().load(graph, buckets=buckets), list(sizes)


def assert_same_results(got, want):
    for position, pair in enumerate(zip(got, want, strict=True)):
        assert_same(
            *pair,
            rtol=1e-5 if pair[1].dtype.size_in_bits > 16 else None,
            where=f"result {position}",
        )


def check_padded(graph, function, operands):
    """Returns the names that were padded."""
    model, names = in_a_bucket(graph, operands)
    assert_same_results(model(*operands), as_list(function(*map(Tensor, operands))))
    said = model.explain()
    padded = {name for name in names if f"{name} is padded" in said}
    assert all(f"{name} <= " in said for name in padded), said
    return padded


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SAMPLES)
def test_every_op_in_a_bucket(name):
    function, *operands = SAMPLES[name]
    operands = [x if x is KEY else np.asarray(x) for x in operands]
    graph = with_names(function, operands)
    lacking = [
        n.op.name for n in frozen(graph).program.walk() if not isinstance(n.op.axes, Parallel)
    ]
    assert lacking == (["maxjax.kv_cache_write"] if name == "inplace_custom" else [])
    check_padded(graph, function, operands)


B, N, M = 3, 6, 5
X = real(B, N, 4).astype(np.float32)
Y = real(B, M, 4).astype(np.float32)
TIES = np.float32([[np.nan, -np.inf, np.inf, np.nan, -np.inf, np.inf]] * B)
IDS = np.array([[0, -1, 2, 4, -5, 1]] * B)
LIMITS = np.int8([[127, -128, 127, -128, 0, 1]] * B)
INPUTS = {
    "x": (X, ["b", "n", 4]),
    "y": (Y, ["b", "m", 4]),
    "ties": (TIES, ["b", "n"]),
    "ids": (IDS, ["b", "n"]),
    "limits": (LIMITS, ["b", "n"]),
    "key": (KEY, [2]),
}


def stored(destination, source, *index):
    destination = F.constant(destination)
    destination[index] = source
    return destination


def attention(x, y, **options):
    return F.scaled_dot_product_attention(*(t.unsqueeze(2) for t in (x, y, y)), **options)


def image(x):
    return (x @ x.T).unsqueeze(-1)


ROPE = nn.RotaryEmbedding(weight=Tensor(real(8, 2, 2).astype(np.float32)))
FILTER = real(3, 2, 1, 2).astype(np.float32)

# Calls whose sizes, offsets or counts come from the named dims themselves.
CASES = {
    "merged": lambda x: [x.reshape([-1, 4]), x.flatten(), x.T.reshape([x.shape[0], -1])],
    "merged and split": lambda x: F.cumsum(x.reshape([-1, 4]), 0).reshape(x.shape),
    "sizes swapped": lambda x: x.reshape([x.shape[1], x.shape[0], 2, 2]),
    "split in pairs": lambda x: x.reshape([x.shape[0], x.shape[1] // 2, 8]),
    "rebound": lambda x, y: x[:, 1:].rebind(y.shape) + y,
    "joined": lambda x, y: F.concat([x, y, x[:, :2], y], -2).sum(1),
    "joined in order": lambda x, y: F.concat([y[:, :2], x, y], 1),
    "cut": lambda x, y: [*F.split(x, [1, y.shape[1]], 1), *F.chunk(x, 2, 1)],
    "sliced": lambda x: [x[:, -1], x[-2:, 1::2], x[:, ::-1], x[:, -2::-2], x[:, x.shape[1] // 2 :]],
    "short table": lambda x: Tensor(np.arange(7))[: x.shape[1]] + x.shape[0],
    "sliced by tensors": lambda x, ids: [x[:, ids[0, 1]], x[:, (slice(ids[0, 2], None), 4)]],
    "sliced to a count": lambda x, ids: x[:, (slice(ids[0, 5], None), "rest")].mean(1),
    "tiled": lambda x: [F.tile(x, [2, 3, 1]), F.tile(x[0, :1], [x.shape[1], x.shape[0]])],
    "repeated": lambda x: [F.repeat_interleave(x, r, 1) for r in (2, x.shape[0])],
    "repeated by counts": lambda x, ids: F.repeat_interleave(x, abs(ids[0]), 1, "total"),
    "padded": lambda x: [F.pad(x, [1, 2, 3, 2, 0, 1], m) for m in ("constant", "reflect", "edge")],
    "padded to a size": lambda x: F.pad(x, [0, 0, 7 - x.shape[1], 0, 0, 0], value=2.0),
    "reduced": lambda x: [
        reduce(x, axis=axis)
        for reduce in (F.sum, F.mean, F.max, F.argmin, F.var, F.logsumexp, F.prod)
        for axis in (None, 1, (0, 1))
    ],
    "norms": lambda x: [F.vector_norm(x, 1, ord=p) for p in (0, 1, 3, -1, np.inf, -np.inf)],
    "equal rows": lambda x: F.var(x * 0 + 0.1, 1) == 0,
    "integers": lambda limits: [
        f(limits) for f in (F.max, F.min, F.mean, F.argmax, F.argmin, F.softmax, F.logsumexp)
    ],
    "narrow floats": lambda x: [
        f(x.cast(dtype), axis=1)
        for f in (F.max, F.softmax)
        for dtype in ("bfloat16", "float8_e4m3fn")
    ],
    "orders": lambda ties, limits: [
        y
        for x in (ties, limits, limits > 0)
        for y in (F.argsort(x), F.argsort(x, False), *F.top_k(x, 6), *F.bottom_k(x, x.shape[1]))
    ],
    "searched": lambda x: [
        F.searchsorted(F.cumsum(abs(x[0, :, 0])), x * 9, side=side) for side in ("left", "right")
    ],
    "gathered": lambda y, ids: [F.gather(y, ids, 1), F.take_along_axis(y[..., 0], ids, 1)],
    "scattered": lambda x, y, ids: F.scatter_add(y[..., 0], x[..., 0], ids, 1),
    "counted": lambda x: [
        F.nonzero(x > 0, "hits"),
        F.nonzero(x > 0, "hits").cast("float32").mean(0),
    ],
    "segments": lambda x, ids: [F.segment_mean(x, ids, "bins"), F.bincount(abs(ids), length="n2")],
    "attention": lambda x, y: [
        attention(x, y),
        attention(x, y, is_causal=True),
        attention(y, x, is_causal=True),
        attention(x, x, is_causal=True),
        attention(x, y, mask=(x @ y.T).unsqueeze(1)),
        attention(x, y, mask=(x @ y.T > 1).unsqueeze(1)),
    ],
    "contracted": lambda x, y: [x.T @ x, F.tensordot(x, y, ([0], [0])), F.outer(x[..., 0], y[0])],
    "diagonals": lambda x, y: [
        F.diagonal(x @ y.T),
        F.trace(x @ y.T),
        F.set_diagonal(x @ y.T, y[..., 0]),
    ],
    "windows": lambda x: [
        F.conv2d(image(x), FILTER, stride=2, padding=1),
        F.conv2d_transpose(image(x), FILTER.swapaxes(2, 3), stride=2),
        F.max_pool2d(-abs(image(x)), (3, 3), stride=2, padding=1, ceil_mode=True),
        F.avg_pool2d(image(x), (3, 2), stride=2, padding=1, count_boundary=False),
        F.overlap_add(F.sliding_window(x, 3, 2, 1), 1, 1),
    ],
    "folded": lambda x: F.fold(
        (x @ x.T).flatten(1).unsqueeze(1) * Tensor.ones([4, 1]), [x.shape[1] + 1] * 2, (2, 2)
    ),
    "normalized": lambda x: [
        F.group_norm(x.T, Tensor.ones([4]), Tensor.zeros([4]), 2, 1e-3),
        F.layer_norm(x.T, x[0, :, 0], x[1, :, 1], 1e-3),
        F.rms_norm(x.T, x[0, :, 0], 1e-3),
    ],
    "made": lambda x: [
        F.arange(x.shape[1], 0, -1),
        F.linspace(0, 1, x.shape[1]),
        F.hann_window(x.shape[1]),
        x / x.shape[0],
        F.constant(x.shape, DType.int64),
    ],
    "drawn": lambda x, key: [
        F.uniform_like(x, (x, 9), key=key),
        F.gaussian(x.shape[1:], key=key),
        F.gaussian(x.T.shape, key=key),
        F.uniform(x.shape, (0, 99), dtype=DType.int32, key=key),
    ],
    "stored": lambda x, ids: [
        stored(x, 1.0, slice(1, None), -1),
        stored(Tensor.zeros([4, 8, 4]), x, slice(1, 1 + x.shape[0]), slice(2, 2 + x.shape[1])),
        stored(Tensor.zeros([8, 4]), x[0], slice(ids[0, 2], ids[0, 2] + x.shape[1])),
        stored(Tensor.zeros([12, 4]), x[0], slice(1, 1 + 2 * x.shape[1] - 1, 2)),
    ],
    "rotated": lambda x: ROPE(x.unsqueeze(2), start_pos=2),
    "branched": lambda x: F.cond(x.sum(None) > -99, [x.type], lambda: F.softmax(x, 1), lambda: x),
    "looped": lambda x: F.while_loop(abs(x), lambda x: x.mean(None) < 9, lambda x: x + x.max(1)),
}


def on_inputs(function, inputs):
    """Returns a graph of a function, and the arrays of the `inputs` that its parameters name."""
    code = function.__code__
    chosen = [inputs[name] for name in code.co_varnames[: code.co_argcount]]
    types = [TensorType(x.dtype, shape) for x, shape in chosen]
    return Graph("case", lambda *xs: function(*map(Tensor, xs)), types), [x for x, _ in chosen]


def check_all_padded(function, inputs):
    graph, operands = on_inputs(function, inputs)
    names = set(names_in(dim for value in graph.inputs for dim in value.shape))
    assert check_padded(graph, function, operands) == names


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_sizes_that_come_from_names(name):
    check_all_padded(CASES[name], INPUTS)
