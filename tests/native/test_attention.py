"""Attention, with and without a cache, against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import maxjax
from maxjax import Tensor, TensorType, nn
from maxjax import functional as F
from maxjax.engine._compiled import Variant
from tests.native.support import assert_near, normal, op_counts, run_all, wide

pytestmark = [pytest.mark.bulk, pytest.mark.filterwarnings("ignore:invalid value")]


def attended(query, key, value, mask=None, is_causal=False):
    key, value = (wide(x).repeat(query.shape[2] // x.shape[2], 2) for x in (key, value))
    scores = np.einsum("bqhd,bkhd->bhqk", wide(query), key) / query.shape[3] ** 0.5
    bias = 0 if mask is None else np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    seen = (bias > -np.inf) & np.tri(*scores.shape[2:], 0 if is_causal else key.shape[1], bool)
    seen = np.broadcast_to(seen, scores.shape)
    weights = scipy.special.softmax(np.where(seen, scores + bias, -np.inf), -1)
    mixed = np.einsum("bhqk,bkhd->bqhd", weights, value)
    return np.where(seen.any(-1).swapaxes(1, 2)[..., None], mixed, 0)


def attend(query, key, value, mask=None, is_causal=False):
    return F.scaled_dot_product_attention(query, key, value, mask=mask, is_causal=is_causal)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_drawn_sizes_and_masks(kernels, dtype):
    rng, cases = np.random.default_rng(0), []
    for length, keys in [(1, 1), (1, 300), (0, 5), (7, 19), (33, 33), (210, 277), (130, 40)]:
        batch, heads, group, dim, value_dim = rng.integers(1, [3, 3, 4, 70, 70])
        shapes = (length, heads * group, dim), (keys, heads, dim), (keys, heads, value_dim)
        operands = [normal(rng, batch, *shape, dtype=dtype) for shape in shapes]
        keep = rng.random((batch, 1, 1, keys)) < 0.7
        bias = np.where(
            rng.random((length, keys)) < 0.6, normal(rng, heads * group, length, keys), -np.inf
        )
        cases += [
            (operands, True),
            ([*operands, keep], False),
            ([*operands, bias], length % 2 == 1),
        ]
    calls = [(functools.partial(attend, is_causal=is_causal), xs) for xs, is_causal in cases]
    for got, (xs, is_causal) in zip(run_all(calls, "attention"), cases, strict=True):
        assert_near(got, attended(*xs, is_causal=is_causal), 2e-5)


def test_nan_infinities_and_extreme_values(kernels):
    rng = np.random.default_rng(0)
    query, key, value = normal(rng, 3, 6, 70, 1, 20)
    query[0, 5, 0, 0], key[1, 60, 0, 0], value[2, 65, 0, 3], value[3, 2, 0, 0] = [np.nan] * 3 + [
        np.inf
    ]
    value[4], value[5] = 3e38, value[5] * 1e-33
    (got,) = run_all(
        [(functools.partial(attend, is_causal=True), [query, key, value])], "attention"
    )
    assert_near(got, attended(query, key, value, is_causal=True))


def test_keys_are_read_through_views_at_any_size():
    def forward(query, keys, values):
        views = (F.permute(x, [2, 0, 1]).unsqueeze(0) for x in (keys, values))
        return attend(query, *views)

    memory = TensorType("float32", [2, 24, "keys"])
    compiled = maxjax.compile(forward, TensorType("float32", [1, "n", 4, 24]), memory, memory)
    assert op_counts(compiled) == {"attention": 1, "copy": 1}
    rng = np.random.default_rng(0)
    for length, count in [(1, 40), (3, 70), (50, 131)]:
        query, (keys, values) = normal(rng, 1, length, 4, 24), normal(rng, 2, 2, 24, count)
        want = attended(query, *(x.transpose(2, 0, 1)[None] for x in (keys, values)))
        assert_near(np.asarray(compiled(query, keys, values)), want)
    arrays = jax.device_put((query, keys, values), jax.devices("cpu")[0])
    assert_near(np.asarray(jax.jvp(compiled, arrays, arrays)[0]), want)


@pytest.mark.parametrize(
    ("dtype", "window"), [("float32", None), ("bfloat16", 37), ("float16", 150)]
)
def test_a_cache_gives_a_token_the_same_bits_in_any_batch(kernels, dtype, window):
    table = normal(np.random.default_rng(0), 200, 8, 24).astype(dtype).astype("f4")

    def step(tokens, cache):
        parts = F.split(F.gather(Tensor(table), tokens, axis=0), [4, 2, 2], axis=2)
        return cache.attend(0, *parts, window=window)

    caches = [nn.KVCache(1, 2, 24, 203, batch=batch, dtype=dtype) for batch in (2, 1)]
    step, tokens = maxjax.compile(step, *caches[0].step_types), list(range(200))
    whole = np.asarray(caches[0].feed(step, [tokens[:9], tokens]))
    query, key, value = np.split(table[None], [4, 6], 2)
    seen = ~np.tri(200, k=-(window or 200), dtype=bool)
    assert_near(whole[1:], attended(query, key, value, seen, is_causal=True))
    assert not whole[0, 9:].any()
    for first, last in [(0, 170), (170, 171), (171, 174)]:
        part = caches[1].feed(step, [tokens[first:last]])
        np.testing.assert_array_equal(part[0], whole[1, first:last])


@pytest.mark.parametrize("reads_all", [False, True])
def test_the_end_of_a_step_is_computed_for_the_last_tokens(reads_all):
    rng = np.random.default_rng(0)
    table, first, second = normal(rng, 9, 32), normal(rng, 32, 32), normal(rng, 32, 32)
    scale = normal(rng, 32)

    def step(tokens, cache):
        x = F.gather(table, tokens, axis=0)
        x = x + x @ first
        y = x + F.relu(F.rms_norm(x, scale, 1e-5) @ second + scale)
        return cache.last(y), *[x] * reads_all

    cache = nn.KVCache(1, 1, 1, 8, batch=2)
    compiled = maxjax.compile(step, *cache.step_types)
    products = (node for node in compiled.model._plan.tuned.nodes if node.op.name == "product")
    assert [len(node.outputs[0].shape) for node in products] == [2 + reads_all, 2]
    x = wide(table[[3, 8]]) @ (np.eye(32) + first)
    normed = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale
    got = cache.feed(compiled, [[1, 2, 3], [8]])[0]
    assert_near(np.asarray(got), x + (normed @ second + scale).clip(0))


def test_a_step_copies_no_buffer():
    def step(tokens, cache):
        x = F.gather(np.ones((2, 2, 16), "f4"), tokens, axis=0)
        return cache.attend(0, x, x, x)

    cache = nn.KVCache(1, 2, 16, 4096, dtype="bfloat16")
    (stage,) = maxjax.compile(step, *cache.step_types).model._plan.schedule.stages
    sizes = {"batch": 1, "length": 1, "capacity": 4096}
    jitted = stage._jit(Variant(tuple(map(sizes.get, stage.names))))
    with jax.enable_x64(True):
        program = jitted.lower(*stage.argument_types(sizes)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4096


def test_the_scores_are_never_held_whole():
    x = TensorType("float32", [1, 2048, 2, 16])
    (stage,) = maxjax.compile(attend, x, x, x).model._plan.schedule.stages
    on_cpu = jax.sharding.make_single_device_sharding(jax.devices("cpu")[0])
    program = jax.jit(stage.function({}), in_shardings=on_cpu).lower(*stage.argument_types({}))
    assert program.compile().memory_analysis().temp_size_in_bytes < 2048 * 2048
