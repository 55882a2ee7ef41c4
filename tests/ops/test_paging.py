"""The paged ops against NumPy: eagerly, and in padded models with and without the CPU kernels."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import maxjax
from maxjax import BufferType, Tensor, TensorType
from maxjax import functional as F
from maxjax.driver import CPU
from maxjax.engine._compiled import Variant
from tests.paged import draw_batch

pytestmark = pytest.mark.bulk

LAYOUT = [TensorType("uint32", shape) for shape in (["batch", "width"], ["batch"], ["ends"])]


def step(pool, query, key, value, layout, **options):
    F.paged_store(pool, key, *layout, at=(0, 1))
    F.paged_store(pool, value, *layout, at=(1, Tensor(np.uint32(1))))
    return F.paged_attention(
        query, pool, pool, *layout, keys_at=(0, 1), values_at=(1, -1), **options
    )


def compiled(function, batch):
    pool = BufferType(batch.pool.dtype, ["pages", *batch.pool.shape[1:]])
    rows = [
        TensorType("float32", ["rows", *x.shape[1:]]) for x in (batch.query, *batch.keys[:1] * 2)
    ]
    buckets = {
        "rows": len(batch.query) + 5,
        "batch": 9,
        "ends": 11,
        "width": 3 + batch.table.shape[1],
    }
    return maxjax.compile(function, pool, *rows, LAYOUT, buckets=buckets)


@pytest.fixture(params=["eager", "kernels", "no kernels"])
def run(request, monkeypatch):
    """Returns the result of a step on a batch, and the pool after it."""
    if request.param == "no kernels":
        monkeypatch.setenv("MAXJAX_KERNELS", "off")

    def run(batch, function=step, pool=None):
        pool = Tensor(batch.pool) if pool is None else pool
        rows = map(Tensor, (batch.query, batch.new(batch.keys), batch.new(batch.values)))
        function = function if request.param == "eager" else compiled(function, batch)
        return jax.tree.map(np.asarray, function(pool, *rows, list(batch.layout))), np.asarray(pool)

    return run


def test_every_mask_on_scattered_pages_that_hold_nan(run):
    rng = np.random.default_rng(0)
    batch = draw_batch(rng, [0, 7, 3, 21, 4], [9, 1, 0, 6, 1], size=4, spare_rows=2)
    bias = rng.normal(size=(4, 1, 30)).astype("f4")
    bias[1, 0, 1::2] = -np.inf
    masks = [
        {},
        {"is_causal": False, "scale": 0.1},
        {"window": 3, "sinks": np.float32([0, -np.inf, 5, -2])},
        {"chunk": 5, "bias": np.where(np.arange(30) % 5 == 0, np.float32(1), bias)},
    ]

    def every_mask(*operands):
        return [step(*operands, **options) for options in masks]

    results, pool = run(batch, every_mask)
    for got, options in zip(jax.tree.leaves(results), masks, strict=True):
        np.testing.assert_allclose(got, batch.attended(**options), atol=1e-5)
    np.testing.assert_array_equal(pool, batch.pool_up_to([len(x) for x in batch.keys]))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("size", "dim", "dtype", "window"),
    [(16, 64, "f4", None), (128, 24, jnp.bfloat16, 150), (1, 1, "f2", 600), (7, 17, "f4", 2**40)],
)
def test_long_sequences_of_any_page_size(run, size, dim, dtype, window):
    rng = np.random.default_rng(0)
    batch = draw_batch(rng, [600, 0, 1100, 33], [300, 1300, 1, 1], size, dim=dim, dtype=dtype)
    got, pool = run(batch, functools.partial(step, window=window))
    np.testing.assert_allclose(jax.tree.leaves(got)[0], batch.attended(window=window), atol=1e-5)
    want = batch.pool_up_to([len(x) for x in batch.keys])
    np.testing.assert_array_equal(pool.astype("f4"), want.astype("f4"))


def test_what_was_stored_is_read_back_with_its_positions(run):
    def stored(pool, query, key, value, layout):
        F.paged_store(pool, key, *layout, at=[1, 0])
        found = F.paged_read(pool, key.shape[0], *layout, at=[1, 0])
        return found, F.ragged_positions(key.shape[0], *layout[1:])

    batch = draw_batch(np.random.default_rng(0), [3, 9, 0], [2, 0, 3], size=2, spare_rows=1)
    found, positions = jax.tree.leaves(run(batch, stored)[0])
    np.testing.assert_array_equal(found, np.nan_to_num(batch.new(batch.keys), posinf=0))
    assert positions.tolist() == [3, 4, 0, 1, 2, 0]


def test_a_bad_batch_is_named_and_stores_nothing():
    batch = draw_batch(np.random.default_rng(0), [3, 1], [2, 1], size=2)
    model, rows = compiled(step, batch), [batch.query, batch.new(batch.keys), batch.new(batch.keys)]
    for position, at, value, message in [
        (0, (0, 2), 6, "the table holds 6 for a position in use, but the pool has 6 pages"),
        (0, (0, 0), 2**32 - 1, "the table holds 4294967295"),
        (1, 0, 7, "a sequence has 9 positions, but the table has 4 pages of 2"),
        (2, 0, 1, "offsets must start at 0, got 1"),
        (2, 2, 1, "offsets must not fall, but fall to 1"),
        (2, 2, 4, "offsets end at 4, but the batch has 3 rows"),
    ]:
        layout, pool = [x.copy() for x in batch.layout], Tensor(batch.pool)
        layout[position][at] = value
        for function in (model, step):
            with pytest.raises(ValueError, match=message):
                function(pool, *map(Tensor, rows), layout)
        np.testing.assert_array_equal(pool, batch.pool)
    with pytest.raises(ValueError, match="2 sequences need 3 offsets, got 2"):
        model(pool, *rows, [*batch.layout[:2], batch.offsets[:2]])


POOL, ROWS = np.zeros((2, 3, 4, 2, 1), "f4"), np.zeros((1, 2, 1), "f4")
ONE = np.int32([[0]]), np.int32([2]), np.int32([0, 1])


def attend(query=ROWS, values=POOL, **options):
    at = {"keys_at": 0, "values_at": 1}
    return F.paged_attention(query, POOL, values, *ONE, **at | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.paged_store(jnp.asarray(POOL), ROWS, *ONE, at=0), "cannot be stored into"),
        (lambda: F.paged_store(Tensor(POOL), ROWS[:, :1], *ONE, at=0), r"must be \[rows, 2, 1\]"),
        (lambda: F.paged_store(Tensor(POOL), ROWS, *ONE), "at needs 1 indices"),
        (lambda: attend(keys_at=3), "keys_at holds 3"),
        (lambda: attend(keys_at=Tensor(np.array(3))), "at holds 3"),
        (lambda: attend(np.zeros((1, 3, 1), "f4")), "a multiple of 2"),
        (lambda: attend(ROWS.astype(int)), "query must be a tensor of floats"),
        (lambda: attend(values=POOL[:1]), "values must be shaped as keys"),
        (lambda: F.paged_store(Tensor(POOL), ROWS, None, *ONE[1:], at=0), "table must be a tensor"),
        (
            lambda: F.paged_read(Tensor(POOL, device=CPU(1)), 1, *map(Tensor, ONE), at=0),
            "pool is on cpu:1 but table is on",
        ),
        (lambda: jax.jit(attend)(window=2), "window must be an int, got a traced value"),
        (lambda: attend(window=0), "window must be 1 or more"),
        (lambda: attend(window=2, is_causal=False), "needs is_causal=True"),
        (lambda: attend(sinks=np.zeros(1, "f4")), r"sinks must be \[2\]"),
        (lambda: attend(bias=np.zeros(2, "f4")), "has 3 positions, but bias has 2 keys"),
        (lambda: attend(bias=np.zeros((3, 1, 4), "f4")), "does not broadcast"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_under_jit_a_bad_read_is_nan_and_a_bad_write_is_dropped():
    def stored(pool, at):
        F.paged_store(pool, ROWS + 1, *ONE, at=at)
        return pool

    assert not np.asarray(jax.jit(stored)(Tensor(POOL), 3)).any()
    attend = jax.jit(
        lambda **options: F.paged_attention(ROWS, POOL, POOL, *ONE, keys_at=0, **options)
    )
    assert np.isnan(attend(values_at=3)).all()
    assert np.isnan(attend(values_at=1, bias=np.zeros(2, "f4"))).all()
    attend = jax.jit(functools.partial(F.paged_attention, keys_at=0, values_at=1))
    assert np.isnan(attend(ROWS, POOL, POOL, np.int32([[2]]), *ONE[1:])).all()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_under_jit_a_bad_position_is_not_clamped(is_compiled):
    def stored_and_attended(pool, *layout):
        F.paged_store(pool, np.ones((2, 2, 1), "f4"), *layout, at=0)
        return F.paged_attention(
            np.ones((2, 2, 1), "f4"), pool, pool, *layout, keys_at=0, values_at=0
        )

    function = stored_and_attended
    if is_compiled:
        types = [TensorType("int32", x.shape) for x in ONE]
        function = maxjax.compile(function, BufferType("float32", POOL.shape), *types)
    jitted = jax.jit(lambda pool, *layout: (function(pool, *layout), pool))
    for length, offsets in [
        (4, [0, 2]),
        (-1, [0, 2]),
        (2**31 - 1, [0, 2]),
        (0, [1, 3]),
        (0, [0, 3]),
    ]:
        mixed, pool = jitted(Tensor(POOL), ONE[0], np.int32([length]), np.int32(offsets))
        assert np.isnan(jax.tree.leaves(mixed)[0]).all()
        assert not np.asarray(pool).any()
    mixed, _ = jitted(Tensor(POOL), ONE[0], np.int32([2]), np.int32([0, 2]))
    np.testing.assert_allclose(
        jax.tree.leaves(mixed)[0][:, 0, 0], [np.e / (np.e + 2), np.e / (np.e + 1)], rtol=1e-6
    )


@pytest.mark.exhaustive
def test_the_gradient_over_several_blocks_is_that_of_plain_attention():
    batch = draw_batch(np.random.default_rng(0), [600], [3], size=8)
    pool, seen = batch.pool_up_to([603]), np.tri(3, 603, 600, bool)

    def paged(query):
        at = {"keys_at": (0, 1), "values_at": (1, 1)}
        return jnp.sum(F.paged_attention(query, pool, pool, *batch.layout, **at) ** 2)

    def plain(query):
        keys, values = (jnp.float32(x[0][None]) for x in (batch.keys, batch.values))
        return jnp.sum(jax.nn.dot_product_attention(query[None], keys, values, mask=seen) ** 2)

    got, want = (jax.grad(loss)(jnp.asarray(batch.query)) for loss in (paged, plain))
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_layers_share_one_check_and_copy_no_pool():
    def layers(pool, query, key, value, layout):
        for _ in range(3):
            query = step(pool, query, key + query[:, :2], value, layout)
        return query

    batch = draw_batch(np.random.default_rng(0), [3, 1], [2, 1], size=16, dtype=jnp.bfloat16)
    (stage,) = compiled(layers, batch).model._plan.schedule.stages
    assert [node.op.id for node in stage.program.nodes].count("ragged_span") == 1
    sizes = {"pages": 4096, "rows": 3, "batch": 2, "ends": 3, "width": 2}
    with jax.enable_x64(True):
        jitted = stage._jit(Variant(tuple(map(sizes.get, stage.names))))
        program = jitted.lower(*stage.argument_types(sizes)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**16


@pytest.mark.parametrize("mode", ["eager", "lazy", "compiled"])
def test_a_batch_of_numpy_arrays_follows_the_pool_to_its_device(mode):
    def stored_and_read(pool):
        F.paged_store(pool, ROWS + 6, *ONE, at=np.array(1))
        mixed = F.paged_attention(ROWS, pool, pool, *ONE, keys_at=0, values_at=1)
        return mixed, F.paged_read(pool, 1, *ONE, at=1)

    pool, function = Tensor(POOL, device=CPU(1)), stored_and_read
    if mode == "compiled":
        function = maxjax.compile(function, BufferType("float32", POOL.shape, CPU(1)))
    with F.lazy() if mode == "lazy" else contextlib.nullcontext():
        mixed, found = function(pool)
    assert mixed.device == found.device == CPU(1)
    assert (mixed.tolist(), found.tolist()) == ([[[2], [2]]], [[[6], [6]]])


@pytest.mark.parametrize("count", [1, 2])
def test_a_batch_of_numpy_arrays_follows_a_jax_array(count):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[1 : 1 + count], ["heads"])
    pool = jax.device_put(POOL + 6, jax.NamedSharding(mesh, jax.P(None, None, None, "heads")))
    assert F.paged_read(pool, 1, *ONE, at=1).tolist() == [[[6], [6]]]


@pytest.mark.torch
def test_torch_tensors_are_operands():
    torch = pytest.importorskip("torch")
    pool, layout = Tensor(POOL), list(map(torch.tensor, ONE))
    F.paged_store(pool, torch.full(ROWS.shape, 6, dtype=torch.bfloat16), *layout, at=1)
    pool, query = torch.tensor(pool.to_numpy()), torch.tensor(ROWS)
    assert F.paged_read(pool, 1, *layout, at=1).tolist() == [[[6], [6]]]
    mixed = F.paged_attention(query, pool, pool, *layout, keys_at=0, values_at=1)
    assert mixed.tolist() == [[[2], [2]]]


def test_a_row_that_sees_no_key_gives_zeros_beside_any_sink():
    mixed = attend(bias=np.full(3, -np.inf, "f4"), sinks=np.float32([np.inf, np.nan]))
    assert mixed.tolist() == [[[0], [0]]]
