"""The parts that the architectures share, under the names that transformers gives them."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from maxjax import functional as F
from maxjax import nn, random
from maxjax.dtype import DType
from maxjax.models._config import Config, Rotary
from maxjax.nn._quantizable import Quantizable
from maxjax.nn.rope.rope import rotate
from maxjax.tensor import Tensor

_Function: TypeAlias = Callable[[Tensor], Tensor]


class Cache(Protocol):
    """What a decoder asks about the tokens before its own. `nn.KVCache` describes the methods."""

    def positions(self, tokens: Tensor) -> Tensor: ...

    def last(self, x: Tensor) -> Tensor: ...

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
    ) -> Tensor: ...


class Context:
    """What the layers of one call share: the cache, and the rotations by each token's position."""

    def __init__(self, tokens: Tensor, cache: Cache) -> None:
        self.cache = cache
        self._positions = cache.positions(tokens).cast(DType.float32)[..., None]
        self._angles: dict[Rotary, tuple[Tensor, Tensor]] = {}

    def rotated(self, x: Tensor, rotary: Rotary) -> Tensor:
        if rotary not in self._angles:
            angles = self._positions * np.array(rotary.frequencies, np.float32)
            self._angles[rotary] = F.cos(angles) * rotary.gain, F.sin(angles) * rotary.gain
        return rotate(x, *self._angles[rotary], adjacent=rotary.adjacent)


class ScaledLinear(nn.Linear):
    """A GGUF file may keep a factor of a matrix beside it."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.scale = Tensor.ones([1])

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * self.scale


def linear(config: Config, name: str, inputs: int, outputs: int) -> nn.Linear:
    """Returns the projection of this name, with the bias or else the scale that the model has."""
    has_bias, has_scale = (f"{name}.{extra}" in config.extras for extra in ("bias", "scale"))
    if has_scale and not has_bias:
        return ScaledLinear(inputs, outputs)
    return nn.Linear(inputs, outputs, bias=has_bias)


def norm(config: Config, width: int) -> nn.RMSNorm:
    return (nn.GemmaRMSNorm if config.is_gemma else nn.RMSNorm)(width, config.epsilon)


class Attention(nn.Module[..., Tensor]):
    """Each head of keys and values serves a group of query heads."""

    def __init__(self, config: Config, layer: int) -> None:
        self.layer, self.head_dim, self.scale = layer, config.head_dim, config.scale
        self.rotary, self.window, _ = config.layers[layer]
        queries, keys = config.heads * config.head_dim, config.key_heads * config.head_dim
        name = f"layers.{layer}.self_attn"
        self.q_proj = linear(config, f"{name}.q_proj", config.width, queries)
        self.k_proj = linear(config, f"{name}.k_proj", config.width, keys)
        self.v_proj = linear(config, f"{name}.v_proj", config.width, keys)
        self.o_proj = linear(config, f"{name}.o_proj", queries, config.width)
        self.q_norm = norm(config, config.head_dim) if config.has_head_norms else None
        self.k_norm = norm(config, config.head_dim) if config.has_head_norms else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        batch, length, _ = x.shape
        query, key, value = (
            projection(x).reshape([batch, length, -1, self.head_dim])
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
        query, key = context.rotated(query, self.rotary), context.rotated(key, self.rotary)
        mixed = context.cache.attend(
            self.layer, query, key, value, scale=self.scale, window=self.window
        )
        return self.o_proj(mixed.reshape([batch, length, -1]))


class GatedMLP(nn.Module[[Tensor], Tensor]):
    def __init__(self, config: Config, layer: int) -> None:
        name, self.uses_gelu = f"layers.{layer}.mlp", config.is_gemma
        self.gate_proj = linear(config, f"{name}.gate_proj", config.width, config.units)
        self.up_proj = linear(config, f"{name}.up_proj", config.width, config.units)
        self.down_proj = linear(config, f"{name}.down_proj", config.units, config.width)

    def forward(self, x: Tensor) -> Tensor:
        gate = self.gate_proj(x)
        gate = F.gelu(gate, approximate="tanh") if self.uses_gelu else F.silu(gate)
        return self.down_proj(gate * self.up_proj(x))


class GroupedLinear(nn.Module[[Tensor, Tensor], Tensor], Quantizable):
    """A matrix for each expert."""

    _quantized_rank = 3

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        self.weight = random.normal([experts, outputs, inputs])

    def forward(self, x: Tensor, experts: Tensor) -> Tensor:
        return F.grouped_matmul(x, self.weight, experts, encoding=self.quantization_encoding)


class Experts(nn.Module[[Tensor, Tensor], Tensor]):
    """Gated MLPs. It gives `[..., k, width]`: the results of the k that each token has chosen."""

    def __init__(self, config: Config) -> None:
        self.gate_proj = GroupedLinear(config.experts, config.width, config.expert_units)
        self.up_proj = GroupedLinear(config.experts, config.width, config.expert_units)
        self.down_proj = GroupedLinear(config.experts, config.expert_units, config.width)

    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:
        x = x[..., None, :]
        return self.down_proj(F.silu(self.gate_proj(x, chosen)) * self.up_proj(x, chosen), chosen)


class MixtureOfExperts(nn.Module[[Tensor], Tensor]):
    def __init__(self, config: Config) -> None:
        self.used, self.normalizes = config.experts_used, config.normalizes_shares
        self.gate = nn.Linear(config.width, config.experts, bias=False)
        self.experts = Experts(config)

    def forward(self, x: Tensor) -> Tensor:
        # XLA's order of sums depends on the batch, and must not reach a token's float32 result.
        # So the sums are float64, which also holds the products of float32 exactly.
        best, chosen = F.top_k(scores := self.gate(x), self.used)
        among = (best if self.normalizes else scores).cast(DType.float64)
        shares = F.exp(best.cast(DType.float64) - F.logsumexp(among)).cast(DType.float32)
        terms = self.experts(x, chosen).cast(DType.float64) * shares.cast(DType.float64)[..., None]
        return functools.reduce(F.add, (terms[..., i, :] for i in range(self.used))).cast(x.dtype)


class Branch(NamedTuple):
    """A layer adds `after(compute(before(x)))` to `x`. Devices can share `compute`, by a sum."""

    before: _Function
    compute: _Function
    after: _Function = lambda x: x


class Layer(nn.Module[[Tensor, Context], Tensor]):
    def __init__(self, config: Config, layer: int) -> None:
        has_experts = config.layers[layer].has_experts
        self.input_layernorm = norm(config, config.width)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = norm(config, config.width)
        self.mlp = MixtureOfExperts(config) if has_experts else GatedMLP(config, layer)

    def branches(self, context: Context) -> list[Branch]:
        attend = functools.partial(self.self_attn, context=context)
        return [
            Branch(self.input_layernorm, attend),
            Branch(self.post_attention_layernorm, self.mlp),
        ]

    def forward(self, x: Tensor, context: Context) -> Tensor:
        for before, compute, after in self.branches(context):
            x = x + after(compute(before(x)))
        return x


class GemmaLayer(Layer):
    """It normalizes the result of each branch too."""

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__(config, layer)
        self.pre_feedforward_layernorm = norm(config, config.width)
        self.post_feedforward_layernorm = norm(config, config.width)

    def branches(self, context: Context) -> list[Branch]:
        attend = functools.partial(self.self_attn, context=context)
        return [
            Branch(self.input_layernorm, attend, self.post_attention_layernorm),
            Branch(self.pre_feedforward_layernorm, self.mlp, self.post_feedforward_layernorm),
        ]
