"""The functions of `max.nn.kernels` against NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import DType, Graph, InferenceSession, Tensor, TensorType
from maxjax.driver import Buffer
from maxjax.experimental.nn.common_layers import functional_kernels
from maxjax.graph import nn, ops
from maxjax.graph.nn import kernels
from maxjax.graph.nn.kernels import MHAMaskVariant
from maxjax.graph.nn.kv_cache import unflatten_ragged_attention_inputs
from tests.paged import draw_batch
from tests.porting.layers import CPU, DEVICES, F32, assert_close, normal, run

pytestmark = pytest.mark.bulk

PARAMS = nn.KVCacheParams(F32, 2, 8, 2, [CPU], page_size=4)
HINTS = np.zeros((1, 2), np.uint32), np.zeros(4, np.int64)
LENGTHS, COUNTS = [5, 0, 3], [1, 7, 3]
POSITIONS = np.concatenate([held + np.arange(n) for held, n in zip(LENGTHS, COUNTS, strict=True)])
TOKENS = len(POSITIONS)


@pytest.fixture
def batch():
    return draw_batch(np.random.default_rng(0), LENGTHS, COUNTS, PARAMS.page_size)


@pytest.fixture
def stored(batch):
    """Its pool has the new keys and values too."""
    batch.pool = batch.pool_up_to(np.add(LENGTHS, COUNTS))
    return batch


def record(function, x, params=PARAMS):
    """`function` gets the rows, their offsets, the cache and the layer's index."""
    (device,) = params.devices
    types = [
        TensorType(x.dtype, ["total_seq_len", *x.shape[1:]], device),
        TensorType(DType.uint32, ["input_row_offsets_len"], device),
        *params.get_symbolic_inputs()[0],
    ]
    with Graph("kernel", input_types=types) as graph:
        rows, offsets, *flat = graph.inputs
        (cache,) = unflatten_ragged_attention_inputs(flat, n_devices=1)
        graph.output(*function(rows, offsets, cache, ops.constant(1, DType.uint32, CPU)))
    return graph


def call(function, batch, x, params=PARAMS):
    """Returns the results, and then the pool."""
    pool = Buffer.from_numpy(batch.pool).to(params.devices[0])
    model = InferenceSession().load(record(function, x, params))
    results = model(x, batch.offsets, pool, batch.lengths, batch.table, *HINTS)
    return [result.to_numpy() for result in (*results, pool)]


def pool_with(batch, **new):
    """Returns the pool as it is once the new rows of `keys` or `values` are others."""
    for name, rows in new.items():
        for own, part in zip(
            getattr(batch, name), np.split(rows, batch.offsets[1:-1]), strict=True
        ):
            own[-len(part) :] = part
    return batch.pool_up_to(np.add(LENGTHS, COUNTS))


def project(wqkv, bias=None, n_heads=4, **options):
    def function(x, offsets, cache, layer):
        weight, shift = (y if y is None else ops.constant(y, device=x.device) for y in (wqkv, bias))
        arguments = PARAMS, x, offsets, weight, cache, layer, n_heads, shift
        return [kernels.fused_qkv_ragged_matmul(*arguments, **options)]

    return function


@pytest.mark.parametrize(("width", "options"), [(32, {}), (5, {"_output_dim": 5})])
def test_qkv_returns_the_queries_and_stores_the_rest(batch, width, options):
    x, wqkv, bias = normal(TOKENS, 6), normal(width + 32, 6, seed=1), normal(width + 32, seed=2)
    query, pool = call(project(wqkv, bias, **options), batch, x)
    expected, keys, values = np.split(x @ wqkv.T + bias, [width, width + 16], 1)
    assert_close(query, expected)
    assert_close(
        pool, pool_with(batch, keys=keys.reshape(-1, 2, 8), values=values.reshape(-1, 2, 8))
    )


def test_a_stored_position_needs_a_page_in_the_pool(batch):
    x, pool = normal(TOKENS, 6), Buffer.from_numpy(batch.pool)
    model = InferenceSession().load(record(project(normal(64, 6)), x))
    batch.table[1, 1] = pages = len(batch.pool)
    with pytest.raises(IndexError, match=f"holds {pages} for a position in use"):
        model(x, batch.offsets, pool, batch.lengths, batch.table, *HINTS)
    np.testing.assert_array_equal(pool.to_numpy(), batch.pool)


def normalize_keys(gamma, **options):
    def function(x, offsets, cache, layer):
        arguments = PARAMS, cache, ops.constant(gamma), 0.1, layer, x.shape[0], offsets, 1.0
        assert kernels.rms_norm_key_cache(*arguments, **options) is None
        return []

    return function


def rms_norm(x, scale, epsilon):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilon) * scale


@pytest.mark.parametrize(
    ("width", "columns", "options"),
    [(8, 8, {}), (8, 3, {"rms_norm_cols": 3}), (16, 16, {"per_head_norm": False})],
)
def test_only_the_new_keys_are_normalized(stored, width, columns, options):
    gamma, keys = normal(columns), stored.new(stored.keys).reshape(-1, width)
    (pool,) = call(normalize_keys(gamma, **options), stored, stored.query)
    keys[:, :columns] = rms_norm(keys[:, :columns], gamma + 1, 0.1)
    assert_close(pool, pool_with(stored, keys=keys.reshape(-1, 2, 8)))


def rope(table, interleaved=True, position_ids=None, mrope_section=None):
    def function(x, offsets, cache, layer):
        ids = None if position_ids is None else ops.constant(position_ids)
        options = ops.constant(table), layer, interleaved, ids, mrope_section
        return [kernels.fused_qk_ragged_rope(PARAMS, x, offsets, cache, *options)]

    return function


def turned(x, angles, interleaved):
    pairs, result = angles.shape[1] // 2, x.copy()
    first = x.shape[2] - 2 * pairs + 2 * np.arange(pairs) if interleaved else np.arange(pairs)
    second = first + (1 if interleaved else pairs)
    z = (x[..., first] + 1j * x[..., second]) * (angles[:, 0::2] + 1j * angles[:, 1::2])[:, None]
    result[..., first], result[..., second] = z.real, z.imag
    return result


def assert_turns(function, stored, angles, interleaved):
    query, pool = call(function, stored, stored.query)
    assert query.dtype == np.float32
    assert_close(query, turned(stored.query, angles, interleaved))
    assert_close(pool, pool_with(stored, keys=turned(stored.new(stored.keys), angles, interleaved)))


@pytest.mark.parametrize(
    ("interleaved", "width", "dtype"), [(True, 8, "f4"), (False, 8, jnp.bfloat16), (True, 4, "f8")]
)
def test_rope_turns_the_queries_and_the_new_keys(stored, interleaved, width, dtype):
    table = normal(7, width).astype(dtype)
    assert_turns(rope(table, interleaved), stored, table[POSITIONS].astype("f8"), interleaved)


def test_keys_are_read_from_the_pages_only_if_something_else_was_stored_since(batch):
    x, wqkv, table = normal(TOKENS, 6), normal(64, 6, seed=1), normal(7, 8)

    def function(x, offsets, cache, layer):
        query = project(wqkv)(x, offsets, cache, layer)[0].reshape([-1, 4, 8])
        rope(table)(query, offsets, cache, layer)
        cache.kv_blocks[...] = cache.kv_blocks[...] * 2
        return rope(table)(query, offsets, cache, layer)

    assert str(record(function, x)).count("paged_read") == 1
    _, keys, values = np.split((x @ wqkv.T).reshape(-1, 8, 8), [4, 6], 1)
    keys = turned(turned(keys, table[POSITIONS], True), table[POSITIONS], True)
    assert_close(call(function, batch, x)[1] / 2, pool_with(batch, keys=keys, values=values))


def test_position_ids_choose_each_pairs_row(stored):
    table, ids = normal(20, 8), np.random.default_rng(0).integers(20, size=(2, TOKENS), dtype="u4")
    angles = np.where(np.isin(np.arange(8) // 2, [1, 2]), table[ids[1]], table[ids[0]])
    assert_turns(rope(table, False, ids, [1, 2]), stored, angles, False)


@pytest.mark.exhaustive
def test_a_position_beyond_the_rotary_table_is_an_error(stored):
    with pytest.raises(IndexError, match="6"):
        call(rope(normal(6, 8)), stored, stored.query)


def attend(variant, window=-1, sinks=None):
    def function(x, offsets, cache, layer):
        options = variant, 0.3, window, None if sinks is None else ops.constant(sinks)
        return [kernels.flash_attention_ragged(PARAMS, x, offsets, cache, layer, *options)]

    return function


MASKS = {
    MHAMaskVariant.CAUSAL_MASK: {},
    MHAMaskVariant.NULL_MASK: {"is_causal": False},
    MHAMaskVariant.CHUNKED_CAUSAL_MASK: {"chunk": 3},
    MHAMaskVariant.SLIDING_WINDOW_CAUSAL_MASK: {"window": 3},
}


def test_attention_under_every_mask(stored):
    cases = [(variant, sinks) for variant in MHAMaskVariant for sinks in (None, normal(4))]

    def function(*inputs):
        return [attend(variant, 3, sinks)(*inputs)[0] for variant, sinks in cases]

    *results, pool = call(function, stored, stored.query)
    for result, (variant, sinks) in zip(results, cases, strict=True):
        assert_close(result, stored.attended(scale=0.3, sinks=sinks, **MASKS[variant]))
    np.testing.assert_array_equal(pool, stored.pool)


@pytest.mark.exhaustive
def test_a_subgraph_takes_its_layer_as_a_value_from_another_device(stored):
    def function(x, offsets, cache, layer):
        inputs = x, offsets, layer, *cache, cache.dispatch_metadata.tensor
        with Graph.current.add_subgraph("layer", input_types=[y.type for y in inputs]) as layers:
            rows, starts, index, *flat = layers.inputs
            (own,) = unflatten_ragged_attention_inputs(flat, n_devices=1)
            layers.output(*attend(MHAMaskVariant.CAUSAL_MASK)(rows, starts, own, index))
        return ops.call(layers, *inputs)

    params = nn.KVCacheParams(F32, 2, 8, 2, DEVICES[1:2], page_size=4)
    assert_close(call(function, stored, stored.query, params)[0], stored.attended(scale=0.3))


@pytest.mark.exhaustive
def test_the_functional_forms_run_eagerly(stored):
    flat = map(Tensor, (stored.pool, stored.lengths, stored.table, *HINTS))
    (cache,), table = unflatten_ragged_attention_inputs(flat, n_devices=1), normal(7, 8)
    inputs = (
        Tensor(stored.query),
        Tensor(stored.offsets),
        cache,
        Tensor(table),
        Tensor(np.uint32(1)),
    )
    query = functional_kernels.fused_qk_ragged_rope(PARAMS, *inputs)
    assert_close(query.to_numpy(), turned(stored.query, table[POSITIONS], True))
    keys = turned(stored.new(stored.keys), table[POSITIONS], True)
    assert_close(Tensor.from_graph_value(cache.kv_blocks).to_numpy(), pool_with(stored, keys=keys))


def changed(function, position, change):
    return lambda *xs: function(*(change(x) if i == position else x for i, x in enumerate(xs)))


CAUSAL, ROWS, HEADS = attend(MHAMaskVariant.CAUSAL_MASK), normal(1, 6), normal(1, 4, 8)


@pytest.mark.parametrize(
    ("function", "x", "error", "message"),
    [
        (changed(CAUSAL, 3, lambda x: x.cast(DType.int32)), HEADS, ValueError, "layer_idx.*uint32"),
        (changed(CAUSAL, 3, lambda x: 1), HEADS, ValueError, "layer_idx must be a tensor"),
        (changed(CAUSAL, 3, lambda x: ops.constant(2, x.dtype)), HEADS, IndexError, "size 2"),
        (changed(CAUSAL, 1, lambda x: x.cast(DType.int64)), HEADS, ValueError, "offsets.*uint32"),
        (changed(CAUSAL, 2, lambda x: nn.PagedCacheValues(*x)), HEADS, ValueError, "metadata"),
        (changed(CAUSAL, 2, lambda x: [x]), HEADS, TypeError, "must be a PagedCacheValues"),
        (CAUSAL, ROWS, ValueError, "flash_attention_ragged: input must have rank 3"),
        (CAUSAL, HEADS.astype("f2"), ValueError, "input must be float32"),
        (attend("1"), HEADS, ValueError, "must be an MHAMaskVariant"),
        (attend(MHAMaskVariant.CHUNKED_CAUSAL_MASK), HEADS, ValueError, "local_window_size"),
        (attend(MHAMaskVariant.SLIDING_WINDOW_CAUSAL_MASK, 0), HEADS, ValueError, "1 or more"),
        (project(normal(64, 6).astype("f2")), ROWS, ValueError, "wqkv must be float32"),
        (project(normal(64, 6), normal(1)), ROWS, ValueError, r"bias must be \[64\]"),
        (project(normal(64, 6), n_heads=2), ROWS, ValueError, r"\[16 \+ 16 \+ 16, 6\]"),
        (normalize_keys(normal(8).astype("f2")), ROWS, TypeError, "gamma must be float32"),
        (normalize_keys(normal(3)), ROWS, ValueError, "rms_norm_cols=3"),
        (normalize_keys(normal(16)), ROWS, ValueError, "at most 8"),
        (rope(normal(7, 4), False), HEADS, ValueError, "needs interleaved"),
        (rope(normal(7, 8), mrope_section=[4]), HEADS, ValueError, "needs position_ids"),
    ],
)
def test_bad_calls(function, x, error, message):
    with pytest.raises(error, match=message):
        record(function, x)


def test_rows_are_grouped_by_expert_and_multiplied():
    ids, x, weight = (
        np.array([3, 0, 3, 1, 0, 3, 1], np.int32),
        normal(7, 6),
        normal(5, 4, 6, seed=1),
    )

    def forward(ids, x):
        order, starts, restore, experts, stats = indices = kernels.moe_create_indices(ids, 5)
        groups = ops.constant(weight), starts, experts, stats.to(CPU)
        products = kernels.grouped_matmul_ragged(ops.gather(x, order, 0), *groups)
        return ops.gather(products, restore, 0), *indices

    device = DEVICES[1]
    types = [TensorType(y.dtype, ["rows", *y.shape[1:]], device) for y in (ids, x)]
    model = InferenceSession().load(Graph("experts", forward, types))
    products, *indices = (result.to_numpy() for result in model(ids, x))
    assert_close(products, np.einsum("rk,rok->ro", x, weight[ids]))
    order, restore = [1, 4, 3, 6, 0, 2, 5], [4, 0, 5, 2, 1, 6, 3]
    expected = [order, [0, 2, 4, 4, 7, 7], restore, [0, 1, 2, 3, 4], [3, 5]]
    assert [y.tolist() for y in indices] == expected
    assert [y.dtype.name for y in indices] == ["uint32", "uint32", "uint32", "int32", "uint32"]
    assert "is 1 XLA program" in model.explain()
    for bad in (5, -1):
        with pytest.raises(IndexError):
            model(np.where(ids == 1, bad, ids), x)


def test_groups_may_skip_experts_and_leave_their_tails_unset():
    x, weight = normal(6, 3), normal(5, 2, 3, seed=1)
    starts, ids = np.array([0, 2, 3, 6, 0, 99], "u4"), np.array([4, -1, 1, 77, 2], "i4")
    (got,) = run(kernels.grouped_matmul_ragged, {}, x, weight, starts, ids, np.array([3, 3], "u4"))
    assert_close(got, np.concatenate([x[:2] @ weight[4].T, np.zeros((1, 2)), x[3:] @ weight[1].T]))
    for wrong in (weight[:4], weight[..., :2]):
        with pytest.raises(ValueError, match=r"weight must be \[5, out, 3\]"):
            run(kernels.grouped_matmul_ragged, {}, x, wrong, starts, ids, np.array([3, 3], "u4"))


@pytest.mark.parametrize("multiply_before_cast", [False, True])
def test_the_custom_op_rms_norm(multiply_before_cast):
    x, weight = normal(3, 8).astype("f2"), normal(8, seed=1).astype("f2")

    def forward(x, weight):
        x, scalars = x.to(DEVICES[1]), [ops.constant(y, x.dtype, CPU) for y in (0.5, 1.0)]
        values = [x, weight.to(x.device), *scalars]
        parameters = {"multiply_before_cast": multiply_before_cast}
        return ops.custom("rms_norm", x.device, values, [x.type], parameters)[0].tensor

    factors = rms_norm(x.astype("f4"), 1, 0.5), weight.astype("f4") + 1
    rounded = factors if multiply_before_cast else [y.astype("f2") for y in factors]
    np.testing.assert_array_equal(
        run(forward, {}, x, weight)[0], np.multiply(*rounded).astype("f2")
    )
