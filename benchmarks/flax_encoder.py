"""An encoder of MiniLM's sizes in Flax: through `from_jax`, in `nn` layers, and under `jax.jit`."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import maxjax
from benchmarks.harness import Comparison, check_agreement, time_calls, true_float32
from maxjax import Tensor, TensorType, nn
from maxjax import functional as F

WORDS, POSITIONS, WIDTH, HEADS, HIDDEN, LAYERS = 30522, 512, 384, 12, 1536, 6
IN_LAYERS, UNDER_JIT = "in `nn` layers", "under `jax.jit`"


class FlaxLayer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, HIDDEN, rngs=rngs)
        self.down = nnx.Linear(HIDDEN, WIDTH, rngs=rngs)
        self.first, self.second = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array, visible: jax.Array) -> jax.Array:
        x = self.first(x + self.attention(x, mask=visible))
        return self.second(x + self.down(nnx.gelu(self.up(x), approximate=False)))


class FlaxEncoder(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.words = nnx.Embed(WORDS, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(POSITIONS, WIDTH, rngs=rngs)
        self.layers = nnx.List([FlaxLayer(rngs) for _ in range(LAYERS)])

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.words(tokens) + self.positions(jnp.arange(tokens.shape[1]))
        for layer in self.layers:
            x = layer(x, (tokens != 0)[:, None, None, :])
        return x.mean(1)


def _linear(source: nnx.Linear | nnx.LinearGeneral) -> nn.Linear:
    bias = np.ravel(source.bias)
    weight = np.reshape(source.kernel[...], (-1, bias.size)).T
    layer = nn.Linear(*weight.shape[::-1])
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


class Layer(nn.Module):
    def __init__(self, source: FlaxLayer) -> None:
        own = source.attention
        self.query, self.key, self.value, self.out, self.up, self.down = map(
            _linear, (own.query, own.key, own.value, own.out, source.up, source.down)
        )
        self.first, self.second = nn.LayerNorm(WIDTH, 1e-6), nn.LayerNorm(WIDTH, 1e-6)

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        heads = (
            f(x).reshape([*x.shape[:2], HEADS, -1]) for f in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(*heads, mask=visible)
        x = self.first(x + self.out(mixed.reshape(x.shape)))
        return self.second(x + self.down(F.gelu(self.up(x))))


class Encoder(nn.Module):
    def __init__(self, source: FlaxEncoder) -> None:
        self.words = Tensor(source.words.embedding[...])
        self.positions = Tensor(source.positions.embedding[...])
        self.layers = nn.ModuleList(map(Layer, source.layers))

    def forward(self, tokens: Tensor) -> Tensor:
        x = F.gather(self.words, tokens, 0) + self.positions[: tokens.shape[1]]
        for layer in self.layers:
            x = layer(x, (tokens != 0)[:, None, None, :])
        return F.mean(x, 1, keepdims=False)


def run() -> Iterator[Comparison]:
    encoder, tokens_type = FlaxEncoder(nnx.Rngs(0)), TensorType("int32", ["batch", "length"])
    structure, weights = nnx.split(encoder)
    jitted = jax.jit(lambda weights, tokens: nnx.merge(structure, weights)(tokens))
    for batch, length in [(32, 128), (1, 16)]:
        tokens = np.random.default_rng(0).integers(1, WORDS, (batch, length), np.int32)
        tokens[0, -3:] = 0
        models = {
            "maxjax": maxjax.compile(F.from_jax(encoder), tokens_type),
            IN_LAYERS: Encoder(encoder).compile(tokens_type),
            UNDER_JIT: functools.partial(jitted, weights),
        }
        calls = {who: functools.partial(f, jnp.asarray(tokens)) for who, f in models.items()}
        with true_float32():
            check_agreement("the Flax encoder", {who: call() for who, call in calls.items()})
            name, limits = (
                f"a Flax encoder, {batch}×{length} tokens",
                {IN_LAYERS: 1.1, UNDER_JIT: 1},
            )
            yield Comparison(name, time_calls(calls), limits)
