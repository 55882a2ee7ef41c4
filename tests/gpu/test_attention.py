"""The values of attention by tiles. Values of their own size keep it from cuDNN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import functional as F
from maxjax.ops._tuned import tiled_attention
from tests.attention import by_numpy
from tests.support import assert_named_dims, assert_same

pytestmark = [pytest.mark.bulk, pytest.mark.usefixtures("gpu_forms")]
slow = pytest.mark.exhaustive
rng = np.random.default_rng(0)
LENGTH, KEYS = 37, 43  # three tiles each way, of which the last overlap

_SCATTERED = rng.random((2, 4, LENGTH, KEYS)) < 0.1
MASKS = {
    "none": [],
    "left_padding": [np.arange(KEYS) >= np.array([KEYS, 20]).reshape(2, 1, 1, 1)],
    "for_each_head": [_SCATTERED],
    "for_each_query": [_SCATTERED[..., :1]],
    "floats": [np.where(_SCATTERED[0, 0], -np.inf, rng.normal(size=(LENGTH, KEYS))).astype("f4")],
}


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(tiled_attention, "_TILE_SCORES", 1)
    monkeypatch.setattr(tiled_attention, "_SHORTEST_SIDE", 16)


def operands(dtype, length=LENGTH, keys=KEYS):
    shapes = (length, 4, 8), (keys, 2, 8), (keys, 2, 3)
    return [(rng.normal(size=(2, *shape)) / 2).astype(dtype) for shape in shapes]


def attend(query, key, value, mask=None, is_causal=False):
    return F.scaled_dot_product_attention(query, key, value, mask=mask, is_causal=is_causal)


def assert_close(results, wants, dtype):
    for got, want in zip(results, wants, strict=False):
        assert_same(got, want.astype(dtype))


@pytest.mark.parametrize(
    ("mask", "is_causal", "dtype", "length", "keys"),
    [
        ("left_padding", True, "float32", LENGTH, KEYS),
        *(pytest.param(mask, False, "float32", LENGTH, KEYS, marks=slow) for mask in MASKS),
        pytest.param("floats", True, "bfloat16", LENGTH, KEYS, marks=slow),
        pytest.param("for_each_head", True, "float16", LENGTH, KEYS, marks=slow),
        pytest.param("left_padding", False, "bfloat16", 1, KEYS, marks=slow),
        pytest.param("none", True, "float32", 48, 32, marks=slow),
        pytest.param("none", True, "bfloat16", 5, 5, marks=slow),
    ],
)
def test_the_result_and_the_gradients(mask, is_causal, dtype, length, keys):
    arrays = [*operands(dtype, length, keys), *MASKS[mask]]

    def result_and_gradients(*arrays):
        result, pull_back = jax.vjp(
            lambda *xs: attend(*xs, *arrays[3:], is_causal=is_causal), *arrays[:3]
        )
        return result, *pull_back(result)

    want = by_numpy(*arrays, is_causal=is_causal)
    assert_close(jax.jit(result_and_gradients)(*arrays), want, dtype)


@slow
def test_the_gradient_of_a_float_mask():
    arrays = [*operands("float32"), rng.normal(size=(4, LENGTH, KEYS)).astype("f4")]
    got = jax.jit(jax.grad(lambda *xs: jnp.square(attend(*xs)).sum() / 2, 3))(*arrays)
    assert_close([got], [by_numpy(*arrays)[4].sum(0)], "float32")


@slow
def test_a_hidden_key_may_hold_anything_and_a_value_may_be_huge():
    query, key, value = operands("float32")
    value[..., 0] = 3e38
    want = by_numpy(query, key, value, is_causal=True)[0]
    key[:, 38], key[:, 39] = np.nan, np.inf
    want[..., 1], value[:, 0, :, 1] = np.inf, np.inf
    assert_close([attend(query, key, value, is_causal=True)], [want], "float32")


@slow
def test_an_infinite_value_where_tiles_overlap_counts_once():
    query, key, value = operands("float32", keys=41)
    value[:, 30] = np.inf
    assert np.isposinf(attend(query, key, value)).all()


@slow
@pytest.mark.parametrize("transform", ["vmap", "shard_map"])
def test_the_gradients_of_a_mapped_batch(transform):
    arrays = operands("float32", length=33)
    mesh = jax.sharding.Mesh(jax.devices()[:2], ["batch"])
    mapped = {
        "vmap": jax.vmap(lambda *xs: attend(*(x[None] for x in xs))[0]),
        "shard_map": jax.shard_map(
            attend, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch")
        ),
    }[transform]
    gradients = jax.grad(lambda *xs: jnp.square(mapped(*xs)).sum() / 2, (0, 1, 2))
    assert_close(jax.jit(gradients)(*arrays), by_numpy(*arrays)[1:], "float32")


@slow
def test_a_padded_model():
    assert_named_dims(
        attend,
        [[2, "n", 4, 8], [2, "m", 2, 8], [2, "m", 2, 3], ["n", "m"]],
        [[2, "n", 4, 3]],
        lambda *arrays: by_numpy(*arrays)[0].astype("float32"),
        sizes=[{"n": 3, "m": 2}, {"n": 35, "m": 41}],
    )
