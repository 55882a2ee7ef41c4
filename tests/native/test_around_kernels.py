"""A kernel changes nothing for the code around it: JAX's transforms, and the weights' owner."""

import jax
import numpy as np
import pytest

import maxjax
from maxjax import Tensor, TensorType, nn
from maxjax import functional as F
from tests.native.support import assert_near, compile_for, normal, op_counts, wide
from tests.native.test_attention import attend, attended

pytestmark = pytest.mark.bulk


@pytest.mark.parametrize("first_read", ["plain", "set_mesh", "shard_map"])
def test_a_module_can_meet_sharded_arrays_after_it_was_compiled(first_read):
    if jax.default_backend() != "cpu" or jax.device_count() < 2:
        pytest.skip("needs 2 CPU devices, and no other")
    rng = np.random.default_rng(0)
    x, w = normal(rng, 4, 40), normal(rng, 48, 40)
    layer = nn.Linear(40, 48, bias=False)
    layer.load_state_dict({"weight": w})
    first, second = (layer.compile(TensorType("float32", [n, 40])) for n in (4, "n"))
    assert op_counts(first)["product"] == 1
    held = [array for model in (first, second) for array in model.model._runner().arrays.values()]
    assert len({array.unsafe_buffer_pointer() for array in held}) == 1

    mesh = jax.sharding.Mesh(jax.devices()[:2], ["rows"])
    rows = jax.device_put(x, jax.NamedSharding(mesh, spec := jax.P("rows")))
    if first_read == "set_mesh":
        with jax.set_mesh(mesh):
            layer.weight.to_numpy()
    elif first_read == "shard_map":
        apart = jax.shard_map(lambda x: layer(x), mesh=mesh, in_specs=spec, out_specs=spec)
        assert_near(np.asarray(jax.jit(apart)(rows)), wide(x) @ w.T)
    (weight,) = jax.tree.leaves(layer)
    assert (weight.committed, len(weight.devices())) == (False, 1)
    assert_near(np.asarray(jax.jit(lambda layer, x: layer(x))(layer, rows)), wide(x) @ w.T)
    assert_near(np.asarray(first(x)), wide(x) @ w.T)


def test_a_linear_model_can_be_transposed():
    rng = np.random.default_rng(0)
    x, w, scale, y = normal(rng, 3, 40), normal(rng, 40, 40), normal(rng, 40), normal(rng, 3, 40)
    compiled = compile_for(lambda x: x @ Tensor(w) * scale + x, x)
    assert op_counts(compiled)["product"] == 1
    (got,) = jax.linear_transpose(compiled, x)(jax.device_put(y, jax.devices("cpu")[0]))
    assert_near(np.asarray(got), wide(y) * scale @ w.T + y)


def test_no_kernel_keeps_a_tracer():
    w, ones = np.eye(32, dtype="f4"), np.ones(32, "f4")

    def forward(x, cache):
        x = F.max_pool2d(F.conv2d(x @ Tensor(w) + ones, Tensor(w[None, None])), 1)
        x = F.rms_norm(x, ones, 0.0)
        return cache.attend(0, *[attend(x, x, x)] * 3)

    cache = nn.KVCache(1, 1, 32, 4)
    step = lambda tokens, cache: forward(F.gather(Tensor(w[:, None]), tokens, 0), cache)  # noqa: E731
    with jax.checking_leaks():
        got = cache.feed(maxjax.compile(step, *cache.step_types), [[0]])
    assert_near(np.asarray(got).ravel(), (w[0] + 1.0) / np.sqrt(35 / 32))


def test_padded_keys_stay_hidden_without_jit():
    def forward(query, keys):
        return attend(query, *[F.transpose(keys, 1, 2)] * 2)

    types = TensorType("float32", [1, 3, 2, 8]), TensorType("float32", [1, 2, "keys", 8])
    compiled, rng = maxjax.compile(forward, *types), np.random.default_rng(0)
    for count in (3, 5):
        query, keys = normal(rng, 1, 3, 2, 8), normal(rng, 1, 2, count, 8)
        with jax.disable_jit():
            got = compiled(query, keys)
        assert_near(np.asarray(got), attended(query, *[keys.swapaxes(1, 2)] * 2))


def test_the_lowest_float64_bias_hides_no_key():
    query, key, value = normal(np.random.default_rng(0), 3, 1, 2, 1, 8)
    mask = np.array([[np.finfo(float).min] * 2, [-np.inf] * 2])
    got = compile_for(attend, query, key, value, mask)(query, key, value, Tensor(mask))
    assert_near(np.asarray(got)[0], np.stack([wide(value)[0].mean(0), np.zeros((1, 8))]))
