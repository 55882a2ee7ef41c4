"""What JAX code spells out becomes the op that has a kernel, and keeps JAX's results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.jaxpr.support import assert_as_jax, compiled, saved_ops

pytestmark = pytest.mark.bulk

rng = np.random.default_rng(0)
ATTENTION = "scaled_dot_product_attention"


def normal(*shape):
    return rng.normal(size=shape).astype("f4")


def by_hand(change):
    def attend(q, k, v, keep):
        q, k, v = (x.swapaxes(1, 2) for x in (q[:, :, :2], k, v))
        return jax.nn.softmax(change(q @ k.mT / np.sqrt(8), keep)) @ v

    return attend


def by_jax(**options):
    return lambda q, k, v, keep: jax.nn.dot_product_attention(q, k, v, mask=keep, **options)


ATTENTIONS = {
    "grouped": by_jax(),
    "causal": by_jax(is_causal=True, scale=0.5),
    "one_key_head": lambda q, k, v, keep: by_jax()(q, k[:, :, :1], v[:, :, :1], keep),
    "mask_of_each_head": lambda q, k, v, keep: by_jax()(q, k, v, q[..., 0].mT[..., None] > 0),
    "plain": by_hand(lambda scores, keep: scores),
    "infinite_fill": by_hand(lambda scores, keep: jnp.where(keep, scores, -jnp.inf)),
    "rounded_keys": lambda q, k, *rest: by_jax()(q, k.astype("float8_e5m2").astype("f4"), *rest),
    "hiding": by_hand(lambda scores, keep: jnp.where(~keep, -1e9, scores)),
    "bias": by_hand(lambda scores, keep: scores + jnp.where(keep, 0.5, -jnp.inf)),
}


def test_attention_with_rows_that_see_nothing_and_hidden_nan_keys(tmp_path):
    def attend(q, k, v, keep):
        poisoned = jnp.where(keep.any(2).mT[..., None], k, jnp.nan)
        results = {name: f(q, k, v, keep) for name, f in ATTENTIONS.items()}
        return results, by_jax()(q, poisoned, v, keep)

    shapes = ["b", "n", 4, 8], ["b", "m", 2, 8], ["b", "m", 2, 8]
    types = *(("float32", shape) for shape in shapes), ("bool", ["b", 1, "n", "m"])
    model = compiled(attend, *types, buckets={"b": [4], "n": [8], "m": [8]})
    keep = rng.random((3, 1, 5, 7)) < 0.6
    keep[0, 0, 2] = keep[1, 0, :, 3] = False
    arrays = normal(3, 5, 4, 8), normal(3, 7, 2, 8), normal(3, 7, 2, 8), keep
    assert_as_jax(model(*arrays), jax.jit(attend)(*arrays))
    assert saved_ops(model, tmp_path / "model").count(ATTENTION) == len(ATTENTIONS) + 1


def test_what_only_looks_like_attention_is_left_as_it_is(tmp_path):
    def attend(x):
        scores = x @ x.mT
        softly_masked = jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -3.0)
        return jax.nn.softmax(scores, 1) @ x, jax.nn.softmax(softly_masked) @ x

    model, x = compiled(attend, ("float32", ["b", "n", 4])), normal(2, 5, 4)
    assert_as_jax(model(x), jax.jit(attend)(x))
    assert ATTENTION not in saved_ops(model, tmp_path / "model")


WEIGHT, BIAS = normal(32, 4, 16) / 6, normal(4, 16)
MATRIX, ROW = WEIGHT.reshape(32, 64), BIAS.ravel()


@pytest.mark.parametrize(
    ("function", "ops"),
    [
        (lambda x: jax.nn.relu(x @ MATRIX + ROW), "matmul add relu"),
        (lambda x: jax.nn.gelu(x @ MATRIX + ROW), "matmul add gelu"),
        (lambda x: jax.nn.gelu(x @ MATRIX, approximate=False), "matmul gelu"),
        (jax.vmap(jax.vmap(lambda x: jax.nn.silu(MATRIX.T @ x + ROW))), "matmul add silu"),
        (lambda x: jnp.einsum("bnd,dhk->bnhk", x, WEIGHT) + BIAS, "matmul add reshape"),
        (lambda x: jax.nn.standardize(x) * ROW[:32] + ROW[32:], "layer_norm"),
        (lambda x: x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * ROW[:32], "rms_norm"),
        (
            lambda x: jax.nn.relu(lax.conv(x.mT, WEIGHT.mT.swapaxes(0, 1), [1], "SAME")),
            "conv1d relu",
        ),
    ],
)
def test_the_ops_of_a_kernel_follow_each_other(function, ops, tmp_path):
    model, x = compiled(function, ("float32", ["b", "n", 32])), normal(2, 5, 32)
    assert_as_jax(model(x), jax.jit(function)(x))
    views = ("copy", "permute", "squeeze", "unsqueeze")
    assert [op for op in saved_ops(model, tmp_path / "model") if op not in views] == ops.split()
