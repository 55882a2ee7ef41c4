"""A graph whose devices do the same work is one XLA program, and so is one of sharded weights."""

import re

import jax
import numpy as np
import pytest

import maxjax
from maxjax import BufferType, DeviceRef, Graph, InferenceSession, Tensor, TensorType
from maxjax import functional as F
from maxjax._graph.graph import frozen
from maxjax._ir.printing import listing
from maxjax._passes.merging import merge_ranks
from maxjax.graph import ops
from tests.support import assert_same, counting_compiles

pytestmark = pytest.mark.bulk

DEVICES = [DeviceRef.CPU(i) for i in range(4)]
RNG = np.random.default_rng(0)
UP, DOWN = RNG.integers(-2, 3, (4, 8)).astype("f4"), RNG.integers(-2, 3, (8, 4)).astype("f4")
BIG = np.ones((2**17, 4), "f4")


def rows(device, shape=("rows", 4), kind=TensorType):
    return kind("float32", shape, device)


def ramp(*shape):
    return np.arange(np.prod(shape), dtype="f4").reshape(shape) % 7 - 3


def mlp(xs):
    parts = zip(xs, np.split(UP, 4, 1), np.split(DOWN, 4), DEVICES, strict=True)
    shares = [F.relu(x @ Tensor(u, device=d)) @ Tensor(w, device=d) for x, u, w, d in parts]
    return F.allreduce_sum(shares)


def plain_mlp(x):
    return np.maximum(x @ UP, 0) @ DOWN


def programs_in(model):
    return int(re.search(r"is (\d+) XLA", model.explain())[1])


def test_the_pass_gives_one_ranks_program():
    def forward(a, b):
        return F.allreduce_sum([a * 2 + 1, b * 3])

    program = frozen(Graph("g", forward, [rows(d, [2]) for d in DEVICES[:2]])).program
    (node,) = merge_ranks(program, pytest.fail).nodes
    lines = listing(node.attrs["merged"].program, "g").splitlines()
    assert [re.sub(r".* = |\(.*", "", line).strip() for line in lines[1:-1]] == [
        *("by_rank", "mul", "is_rank", "cond"),
        *("graph then_fn", "add", "return %1", "graph else_fn", "blank", "return %1"),
        *("by_rank", "allreduce_sum"),
    ]


def test_tensor_parallel_layers_are_one_padded_program():
    model = maxjax.compile(lambda xs: mlp(mlp(xs)), [rows(d) for d in DEVICES])
    with counting_compiles() as compiles:
        for size in (5, 6, 7, 8):
            for got, device in zip(model([ramp(size, 4)] * 4), DEVICES, strict=True):
                assert_same(got, plain_mlp(plain_mlp(ramp(size, 4))))
                assert got.device == device.to_device()
    assert len(compiles) == 2 and programs_in(model) == 1
    assert "which do the same work" in model.explain() and "rows <= 8" in model.explain()
    model.warm_up(rows=[16])
    with counting_compiles() as compiles:
        model([ramp(11, 4)] * 4)
    assert compiles == []


def test_the_merged_program_lowers_for_cuda_with_its_all_reduces():
    model = maxjax.compile(lambda xs: mlp(mlp(mlp(xs))), [rows(d, [2, 4]) for d in DEVICES])
    (stage,) = model.model._plan.schedule.stages
    with jax.enable_x64(True):
        traced = stage._jit(stage.variant_for({})).trace(*stage.argument_types({}))
        assert "stablehlo.all_reduce" in traced.lower(lowering_platforms=("cuda",)).as_text()
        assert traced.lower().compile().as_text().count(" all-reduce(") == 3


@pytest.mark.parametrize(("table", "programs"), [(BIG[:9], 1), (BIG, 3)])
def test_work_of_one_device_at_the_ends(table, programs):
    def forward(ids):
        weight = Tensor(table, device=DEVICES[1])
        x, *_ = mlp(F.distributed_broadcast(F.gather(weight, ids, 0), DEVICES))
        return (x.to(DEVICES[1]) @ weight.T).sum(None, keepdims=False)

    model = maxjax.compile(forward, TensorType("int64", ["n"], DEVICES[1]))
    assert model(np.arange(3)).item() == plain_mlp(table[:3]).sum() * len(table)
    assert programs_in(model) == programs
    with pytest.raises(IndexError, match=f"holds -999999, out of range .* size {len(table)}"):
        model(np.array([1, 2, 3, -999999, 0]))


def test_every_collective_and_transfers_within_one_program():
    def forward(x, scale):
        xs = [x.to(d) * (scale.to(d) + i) for i, d in enumerate(DEVICES)]
        xs = F.allgather(F.reduce_scatter(xs, axis=1), axis=1)
        xs = F.collective_permute(
            [x + i for i, x in enumerate(xs)], [(i, (i + 1) % 4) for i in range(4)]
        )
        return F.all_to_all(xs, split_axis=1, concat_axis=1), F.allreduce(xs, op="max")[2].sum(
            None, keepdims=False
        )

    model = maxjax.compile(forward, rows(DEVICES[0]), rows(DEVICES[0], []))
    for size in (3, 5):
        total = ramp(size, 4) * 10
        parts, most = model(ramp(size, 4), 1.0)
        for i, part in enumerate(parts):
            assert_same(part, total[:, i : i + 1] + np.float32([3, 0, 1, 2]))
        assert_same(most, (total + 3).sum())
    assert programs_in(model) == 1 and "rows <= 8" in model.explain()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_buffers_are_updated_in_place_and_a_failed_check_stops_every_device(dtype):
    def forward(caches, x, at):
        xs = F.distributed_broadcast(x, DEVICES)
        for cache, x in zip(caches, xs, strict=True):
            cache[0] = x[0].cast(dtype)
        picked = [xs[0][0], xs[1][0], xs[2][at], xs[3][0]]
        for cache, total in zip(caches, F.allreduce_sum(picked), strict=True):
            cache[1] = total.cast(dtype)

    types = [BufferType(dtype, [2], d) for d in DEVICES]
    model = maxjax.compile(
        forward, types, rows(DEVICES[0], [2]), TensorType("int64", [], DEVICES[2])
    )
    caches = [Tensor.zeros([2], dtype=dtype, device=d) for d in DEVICES]
    model(caches, np.float32([1, 5]), 1)
    where = [jax.tree.leaves(x._storage.value)[0].unsafe_buffer_pointer() for x in caches]
    assert [cache.tolist() for cache in caches] == [[1, 8]] * 4 and programs_in(model) == 1
    with pytest.raises(IndexError, match="index 2 is out of range"):
        model(caches, np.float32([2, 5]), 2)
    assert [cache.tolist() for cache in caches] == [[2, 8]] * 4
    assert where == [jax.tree.leaves(x._storage.value)[0].unsafe_buffer_pointer() for x in caches]


def _printing(xs):
    ops.print(xs[0], "x")
    return xs


@pytest.mark.parametrize(
    ("middle", "scale", "reason"),
    [
        (_printing, 16, "print at .* prints"),
        (lambda xs: [xs[0] * Tensor(BIG)[xs[0][0].cast("int64")], *xs[1:]], 16, "different work"),
        (lambda xs: F.allreduce_sum(xs[:2]) + xs[2:], 24, "not over all the devices"),
        (lambda xs: [x * F.nonzero(x, f"n{i}").shape[0] / 4 for i, x in enumerate(xs)], 16, "data"),
    ],
)
def test_other_graphs_run_apart_and_say_why(middle, scale, reason):
    graph = Graph(
        "g",
        lambda *xs: F.allreduce_sum(middle(F.allreduce_sum(xs))),
        [rows(d, [4]) for d in DEVICES],
    )
    model = InferenceSession().load(graph)
    assert [y.tolist() for y in model(*[np.ones(4, "f4")] * 4)] == [[scale] * 4] * 4
    assert re.search(f"do not share a program: .*{reason}", model.explain())


def test_one_program_is_not_said_to_be_apart():
    model = maxjax.compile(lambda x: F.relu(x.to(DEVICES[1])), rows(DEVICES[0]))
    assert "is 1 XLA program" in model.explain() and "do not share" not in model.explain()


def test_a_merged_model_under_a_transform():
    def forward(x):
        return mlp(F.distributed_broadcast(x, DEVICES))[0]

    model = maxjax.compile(forward, rows(DEVICES[0]))
    assert_same(jax.vmap(model)(ramp(2, 3, 4)), plain_mlp(ramp(2, 3, 4)))


def test_empty_results_keep_their_shape():
    types = [rows(device, ["n", "k"]) for device in DEVICES[:2]]
    compiled = maxjax.compile(lambda *xs: F.allreduce_sum([x * 2 for x in xs]), *types)
    results = compiled(*[np.zeros((3, 0), "f4")] * 2)
    assert [(x.shape, x.device.id) for x in results] == [([3, 0], 0), ([3, 0], 1)]


def test_no_device_stores_after_a_check_has_failed_on_one():
    def step(a, b, i, j, u, v):
        a, b = F.allreduce_sum([a, b])
        x, y = F.gather(a, i, 0), F.gather(b, j, 0)
        F.buffer_store(u, x)
        F.buffer_store(v, y)

    kinds = [(TensorType, "float32"), (TensorType, "int32"), (BufferType, "float32")]
    compiled = maxjax.compile(step, *(k(t, [1], d) for k, t in kinds for d in DEVICES[:2]))
    buffers = [Tensor.zeros([1], device=device) for device in DEVICES[:2]]
    with pytest.raises(maxjax.MaxjaxError, match="9"):
        compiled(*[np.ones(1, "f4")] * 2, np.array([9], "i4"), np.array([0], "i4"), *buffers)
    assert "1 XLA program" in compiled.explain()
    assert [x.tolist() for x in buffers] == [[0], [0]]


def test_a_sharded_input_is_padded_to_a_bucket_that_the_mesh_does_not_divide():
    mesh = jax.make_mesh((3,), ("d",), devices=jax.devices("cpu")[:3])
    weight = jax.device_put(UP, jax.NamedSharding(mesh, jax.P()))
    compiled = maxjax.compile(lambda x: x @ weight, rows(DEVICES[0]))
    for count in (3, 6):
        x = jax.device_put(ramp(count, 4), jax.NamedSharding(mesh, jax.P("d")))
        np.testing.assert_array_equal(compiled(x), ramp(count, 4) @ UP)
