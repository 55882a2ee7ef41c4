"""The language model as a module: whole, or split over devices."""

from collections.abc import Sequence

import numpy as np

from maxjax import functional as F
from maxjax import nn
from maxjax._dispatch.handles import device_of, shape_of
from maxjax._kit.shapes import show
from maxjax._types.arrays import ArrayLike
from maxjax._types.device import DeviceRef
from maxjax.dtype import DType, DTypeLike
from maxjax.errors import DeviceError, ShapeError
from maxjax.models._config import Config
from maxjax.models._layers import Cache, Context, GemmaLayer, Layer, linear, norm
from maxjax.tensor import Tensor


class _NoCache:
    """Each row is a whole text, and every token gets its logits."""

    def positions(self, tokens: Tensor) -> Tensor:
        return F.cumsum(F.ones_like(tokens), 1, exclusive=True)

    def last(self, x: Tensor) -> Tensor:
        return x

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
    ) -> Tensor:
        mask = None
        if window is not None:
            at = self.positions(F.zeros_like(query[:1, :, 0, 0]).cast(DType.int32))[0]
            mask = at[:, None] - at < window
        return F.scaled_dot_product_attention(
            query, key, value, mask=mask, is_causal=True, scale=scale
        )


def _as_tokens(tokens: ArrayLike, device: DeviceRef) -> Tensor:
    tokens = np.array(tokens) if isinstance(tokens, Sequence) else tokens  # or they would be floats
    if len(shape := shape_of(tokens)) != 2:
        raise ShapeError(f"tokens must be [batch, length], got shape {show(shape)}.")
    return tokens if isinstance(tokens, Tensor) else Tensor(tokens, device=device)


class Decoder(nn.Module[..., Tensor]):
    """Llama, Mistral, Qwen or Gemma. Its parameters have transformers' names, less `model.`.

    `decoder(tokens)` takes `[batch, length]` ids, and gives the float32 logits after each token.
    `decoder(tokens, cache)` is a step for an `nn.KVCache`, and gives those after each row's last.

    Attributes:
        dtype: That of the activations. The weights may have others.
    """

    def __init__(self, config: Config, dtype: DTypeLike = DType.float32) -> None:
        self.config, self.dtype = config, DType(dtype)
        kind = GemmaLayer if config.is_gemma else Layer
        self.embed_tokens = nn.Embedding(config.vocabulary, dim=config.width)
        self.layers = nn.ModuleList(kind(config, i) for i in range(len(config.layers)))
        self.norm = norm(config, config.width)
        self.lm_head = linear(config, "lm_head", config.width, config.vocabulary)
        if config.is_tied:
            self.lm_head.weight = self.embed_tokens.weight

    @property
    def devices(self) -> list[DeviceRef]:
        """Where its weights are."""
        return [device_of(self.norm.weight)]

    def new_cache(self, capacity: int, batch: int = 1) -> nn.KVCache:
        """Returns an empty cache for `nn.generate`, or for `compile(*cache.step_types)`."""
        return _new_cache([self], capacity, batch)

    def embed(self, tokens: Tensor) -> Tensor:
        x = self.embed_tokens(tokens).cast(self.dtype)
        return x * self.config.width**0.5 if self.config.is_gemma else x

    def logits(self, x: Tensor) -> Tensor:
        logits, cap = self.lm_head(self.norm(x)).cast(DType.float32), self.config.logit_cap
        return logits if cap is None else F.tanh(logits / cap) * cap

    def forward(self, tokens: ArrayLike, cache: Cache | None = None) -> Tensor:
        tokens = _as_tokens(tokens, *self.devices)
        context, x = Context(tokens, cache or _NoCache()), self.embed(tokens)
        for layer in self.layers:
            x = layer(x, context)
        return self.logits(context.cache.last(x))


class SplitDecoder(nn.Module[..., Tensor]):
    """A `Decoder` on several devices, which is called alike, and compiles to one program.

    Every device has the whole hidden state. It computes its share of what attention or the MLP
    adds to it, and an allreduce gives all of them the sum.

    Attributes:
        parts: For each device, a `Decoder` of its share of the heads, the units and the vocabulary.
            The shares are equal, so zeros fill out the last.
    """

    def __init__(self, config: Config, parts: Sequence[Decoder]) -> None:
        self.config, self.parts = config, nn.ModuleList(parts)

    @property
    def devices(self) -> list[DeviceRef]:
        """Where its parts are."""
        return [part.devices[0] for part in self.parts]

    def new_cache(self, capacity: int, batch: int = 1) -> nn.KVCache:
        """Returns an empty cache on all its devices."""
        return _new_cache(self.parts, capacity, batch)

    def forward(self, tokens: ArrayLike, cache: Cache | None = None) -> Tensor:
        if len(set(self.devices)) < len(self.parts):
            raise DeviceError(
                "a split model's parts must be on distinct devices, which JAX's transforms and "
                "pickle do not keep.\nTo train it, load it without devices=. After unpickling, "
                "call to(device) on each of its parts."
            )
        cache = cache or _NoCache()
        copies = F.distributed_broadcast(_as_tokens(tokens, self.devices[0]), self.devices)
        contexts = [Context(x, cache) for x in copies]
        states = F.allreduce_sum([self._embed(*pair) for pair in enumerate(copies)])
        for layers in zip(*(part.layers for part in self.parts), strict=True):
            on_each = [x.branches(context) for x, context in zip(layers, contexts, strict=True)]
            for branches in zip(*on_each, strict=True):
                shares = [
                    own.compute(own.before(x)) for own, x in zip(branches, states, strict=True)
                ]
                each = zip(branches, states, F.allreduce_sum(shares), strict=True)
                states = [x + own.after(total) for own, x, total in each]
        logits = [part.logits(cache.last(x)) for part, x in zip(self.parts, states, strict=True)]
        return F.allgather(logits, axis=-1)[0][..., : self.config.vocabulary]

    def _embed(self, number: int, tokens: Tensor) -> Tensor:
        """Gives zeros for the tokens of other devices. One that none has fails its lookup."""
        part, count = self.parts[number], self.parts[number].config.vocabulary
        rows = tokens - np.array(number * count, np.int32)
        is_foreign = (
            ((rows < 0) | (rows >= count)) & (tokens >= 0) & (tokens < self.config.vocabulary)
        )
        return F.where(is_foreign[..., None], 0, part.embed(F.where(is_foreign, 0, rows)))


def _new_cache(parts: Sequence[Decoder], capacity: int, batch: int) -> nn.KVCache:
    config, devices = parts[0].config, [part.devices[0] for part in parts]
    sizes = len(config.layers), config.key_heads * len(parts), config.head_dim, capacity
    return nn.KVCache(*sizes, batch=batch, dtype=parts[0].dtype, device=devices)
