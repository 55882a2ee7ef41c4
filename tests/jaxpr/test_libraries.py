"""Models of Flax and Equinox that know nothing of maxjax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import maxjax
from tests.jaxpr.support import assert_as_jax, compiled, compiles_of, saved_ops

pytestmark = pytest.mark.torch  # which marks the tests that `make test` does not install for

TOKENS, STATES = ("int32", ["batch", "seq"]), ("float32", ["batch", "seq", 32])


def nnx_decoder():
    from flax import nnx

    class Decoder(nnx.Module):
        def __init__(self, rngs):
            self.table, self.places = nnx.Embed(50, 32, rngs=rngs), nnx.Param(jnp.eye(20, 32))
            self.first, self.second = nnx.LayerNorm(32, rngs=rngs), nnx.RMSNorm(32, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(4, 32, decode=False, rngs=rngs)
            self.up, self.down = nnx.Linear(32, 64, rngs=rngs), nnx.Linear(64, 32, rngs=rngs)
            self.dropout = nnx.Dropout(0.1, deterministic=True, rngs=rngs)

        def __call__(self, ids):
            x = self.table(ids) + self.places[: ids.shape[1]]
            x = x + self.attention(self.first(x), mask=nnx.make_causal_mask(ids))
            x = x + self.dropout(self.down(nnx.gelu(self.up(self.second(x)))))
            return self.table.attend(x[:, -1])

    return (
        Decoder(nnx.Rngs(0)),
        TOKENS,
        {"scaled_dot_product_attention", "layer_norm", "rms_norm", "gelu"},
    )


def linen_convolutions():
    from flax import linen

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.relu(linen.BatchNorm(True)(linen.Conv(8, (3, 3))(x)))
            x = linen.max_pool(x, (2, 2), (2, 2))
            x = linen.silu(linen.GroupNorm(2)(linen.Conv(8, (3, 3), 2)(x)))
            x = linen.avg_pool(linen.ConvTranspose(8, (3, 3), (2, 2))(x), (2, 2), padding="SAME")
            return linen.Dense(3)(linen.LayerNorm()(x).mean((1, 2)) + x[:, -1, -1])

    weights = Net().init(jax.random.key(0), jnp.ones((1, 8, 8, 3)))
    images = "float32", ["batch", "seq", "seq", 3]
    return lambda x: Net().apply(weights, x), images, {"conv2d", "max_pool2d", "relu", "silu"}


def equinox_encoder():
    import equinox as eqx

    key = jax.random.key(0)
    attention, norm = eqx.nn.MultiheadAttention(2, 32, key=key), eqx.nn.LayerNorm(32)
    mlp = eqx.nn.MLP(32, 32, 64, 1, jax.nn.gelu, key=key)

    def encode(x):
        mask = jnp.outer(x[:, 0] > -1, x[:, 0] > -1)
        x = jax.vmap(norm)(x + attention(x, x, x, mask))
        return x + jax.vmap(mlp)(x)

    return jax.vmap(encode), STATES, {"scaled_dot_product_attention", "layer_norm", "gelu"}


def gradient_of_attention():
    def loss(x):
        heads = x.reshape(*x.shape[:2], 4, 8)
        return jnp.sin(jax.nn.dot_product_attention(heads, heads, heads, is_causal=True)).sum()

    return jax.grad(loss), STATES, {"einsum"}


def scanned_layers():
    from flax import linen

    class Layer(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            x = x + linen.SelfAttention(4)(linen.LayerNorm()(x))
            return x + linen.Dense(32)(linen.relu(linen.Dense(64)(x))), None

    stack = linen.scan(linen.remat(Layer), {"params": 0}, split_rngs={"params": True}, length=3)()
    weights = stack.init(jax.random.key(0), jnp.ones((1, 2, 32)), None)
    return (
        lambda x: stack.apply(weights, x, None)[0],
        STATES,
        {"scan", "scaled_dot_product_attention"},
    )


@pytest.mark.parametrize(
    "make",
    [nnx_decoder, linen_convolutions, equinox_encoder, gradient_of_attention, scanned_layers],
)
def test_a_model_is_padded_tuned_and_saved(make, tmp_path):
    pytest.importorskip("flax"), pytest.importorskip("equinox")
    function, (dtype, shape), ops = make()
    model, rng = compiled(function, (dtype, shape)), np.random.default_rng(0)
    for sizes in [(5, 9), (6, 11), (7, 16), (8, 13), (5, 10)]:
        given = [dict(zip(("batch", "seq"), sizes, strict=True)).get(n, n) for n in shape]
        x = (rng.integers(0, 50, given) if dtype == "int32" else rng.normal(size=given)).astype(
            dtype
        )
        want = jax.jit(lambda x: function(x))(x)
        assert_as_jax(model(x), want)
    assert compiles_of(model) <= 3
    saved = set(saved_ops(model, tmp_path / "model"))
    assert ops <= saved and "kernel" not in saved
    assert_as_jax(maxjax.load(tmp_path / "model")(x), want)
