"""A decoder on one device, and the choices of what it returns."""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from maxjax._dispatch.recorder import unnamed_size
from maxjax._graph.value import TensorValue
from maxjax._types.device import DeviceRef
from maxjax._types.dim import Dim
from maxjax.dtype import DType
from maxjax.graph import ops
from maxjax.graph.nn._recorded import at_the_start
from maxjax.graph.nn.kv_cache import KVCacheParams, PagedCacheValues
from maxjax.graph.nn.layer import LayerList, Module
from maxjax.graph.nn.rotary_embedding import RotaryEmbedding

__all__ = [
    "LogitsPostprocessMixin",
    "ReturnHiddenStates",
    "ReturnLogits",
    "Transformer",
    "TransformerBlock",
]

_Layer: TypeAlias = Callable[[TensorValue], TensorValue]
_Values: TypeAlias = Sequence[TensorValue]


class ReturnLogits(enum.StrEnum):
    """The tokens whose logits a model returns, after those of each sequence's last.

    Attributes:
        LAST_TOKEN: No others.
        VARIABLE: The last `return_n_logits[0]` of each sequence, and then their offsets.
        ALL: Every token, and then the input's offsets.
    """

    LAST_TOKEN = "last_token"
    VARIABLE = "variable"
    ALL = "all"


class ReturnHiddenStates(enum.StrEnum):
    """The hidden states that a model returns, after its logits.

    Attributes:
        LAST: Those of each sequence's last token, before the norm.
        ALL_NORMALIZED: Those of every token, after it.
    """

    NONE = "none"
    LAST = "last"
    ALL_NORMALIZED = "all_normalized"


def layer_index(index: int) -> TensorValue:
    return ops.constant(index, DType.uint32, DeviceRef.CPU())


def _scaled(x: TensorValue, factor: float) -> TensorValue:
    """A product by 1 would keep the next sum out of the kernel that gave `x`."""
    return x if factor == 1 else x * factor


def _first_as_dim(counts: TensorValue) -> Dim:
    def measure() -> TensorValue:
        return ops.range(0, counts[0], 1, unnamed_size(), dtype=DType.int64, device=counts.device)

    return at_the_start(measure, counts).shape[0]


class Outputs:
    """Makes a model's results of its last hidden states, of which each device has a copy."""

    return_logits: ReturnLogits
    return_hidden_states = ReturnHiddenStates.NONE
    logits_scaling = 1.0

    def _outputs(
        self,
        states: _Values,
        offsets: _Values,
        return_n_logits: TensorValue,
        norms: Sequence[_Layer],
        head: Callable[[_Values], TensorValue],
    ) -> tuple[TensorValue, ...]:
        def before_ends(distances: Sequence[TensorValue | int]) -> list[TensorValue]:
            """Returns, on each device, the rows that lie so far before each sequence's end."""
            ends = [own[1:].cast(DType.int64).unsqueeze(1) for own in offsets]
            each = zip(states, ends, distances, strict=True)
            return [ops.gather(x, (end - distance).flatten(), 0) for x, end, distance in each]

        def logits(rows: _Values) -> TensorValue:
            scores = head([norm(x) for norm, x in zip(norms, rows, strict=True)])
            scores = scores.cast(DType.float32)
            return scores if self.logits_scaling == 1 else scores / self.logits_scaling

        last = before_ends([1] * len(states))
        results, wanted = [logits(last)], ReturnLogits(self.return_logits)
        if wanted is ReturnLogits.ALL:
            results += logits(states), offsets[0]
        elif wanted is ReturnLogits.VARIABLE:
            n, first = _first_as_dim(return_n_logits), states[0].device
            steps = [ops.range(n, 0, -1, n, dtype=DType.int64, device=x.device) for x in states]
            counts = ops.range(0, offsets[0].shape[0], dtype=DType.int64, device=first)
            results += logits(before_ends(steps)), counts * ops.constant(n, DType.int64, first)
        if (hidden := ReturnHiddenStates(self.return_hidden_states)) is ReturnHiddenStates.LAST:
            results.append(last[0])
        elif hidden is ReturnHiddenStates.ALL_NORMALIZED:
            results.append(norms[0](states[0]))
        return tuple(results)


class LogitsPostprocessMixin(Outputs):
    """Gives `_postprocess_logits` to a model that has `norm`, `lm_head` and `return_logits`.

    The logits are `lm_head(norm(rows))` in float32, divided by `logits_scaling`.
    """

    norm: _Layer
    lm_head: _Layer

    def _postprocess_logits(
        self, h: TensorValue, input_row_offsets: TensorValue, return_n_logits: TensorValue
    ) -> tuple[TensorValue, ...]:
        return self._outputs(
            [h], [input_row_offsets], return_n_logits, [self.norm], lambda xs: self.lm_head(xs[0])
        )


class TransformerBlock(Module):
    """Adds attention and then an MLP to its input. Each follows a norm, and is scaled."""

    def __init__(
        self,
        attention: Callable[..., TensorValue],
        mlp: _Layer,
        attention_norm: _Layer,
        mlp_norm: _Layer,
        residual_multiplier: float = 1.0,
    ) -> None:
        self.self_attn, self.mlp = attention, mlp
        self.input_layernorm, self.post_attention_layernorm = attention_norm, mlp_norm
        self.residual_multiplier = residual_multiplier

    def __call__(
        self,
        layer_idx: TensorValue,
        x: TensorValue,
        kv_collection: PagedCacheValues,
        freqs_cis: TensorValue,
        input_row_offsets: TensorValue,
    ) -> TensorValue:
        attended = self.self_attn(
            layer_idx,
            self.input_layernorm(x),
            kv_collection,
            freqs_cis=freqs_cis,
            input_row_offsets=input_row_offsets,
        )
        x = x + _scaled(attended, self.residual_multiplier)
        return x + _scaled(self.mlp(self.post_attention_layernorm(x)), self.residual_multiplier)


class Transformer(LogitsPostprocessMixin, Module):
    """Embeds a ragged batch of tokens, runs its blocks, and returns a tuple, logits first.

    Its children are `layers`, `norm`, `lm_head` and `embed_tokens`.

    Args:
        layers: Each is called as a `TransformerBlock` is.
    """

    def __init__(
        self,
        dim: int,
        n_heads: int,
        layers: Iterable[Callable[..., TensorValue]],
        norm: _Layer,
        output: _Layer,
        embedding: _Layer,
        kv_params: KVCacheParams,
        rope: RotaryEmbedding,
        return_logits: ReturnLogits = ReturnLogits.LAST_TOKEN,
        return_hidden_states: ReturnHiddenStates = ReturnHiddenStates.NONE,
        embedding_multiplier: float = 1.0,
        logits_scaling: float = 1.0,
    ) -> None:
        self.dim, self.n_heads, self.layers = dim, n_heads, LayerList(layers)
        self.norm, self.lm_head, self.embed_tokens = norm, output, embedding
        self.kv_params, self.rope = kv_params, rope
        self.return_logits, self.return_hidden_states = return_logits, return_hidden_states
        self.embedding_multiplier, self.logits_scaling = embedding_multiplier, logits_scaling

    def __call__(
        self,
        tokens: TensorValue,
        kv_collection: PagedCacheValues,
        return_n_logits: TensorValue,
        input_row_offsets: TensorValue,
        hidden_states: TensorValue | None = None,
    ) -> tuple[TensorValue, ...]:
        """`hidden_states` is for subclasses, and is not read."""
        h = _scaled(self.embed_tokens(tokens), self.embedding_multiplier)
        return self._process_hidden_states(h, kv_collection, return_n_logits, input_row_offsets)

    def _process_hidden_states(
        self,
        h: TensorValue,
        kv_collection: PagedCacheValues,
        return_n_logits: TensorValue,
        input_row_offsets: TensorValue,
    ) -> tuple[TensorValue, ...]:
        shared = {"freqs_cis": self.rope.freqs_cis, "input_row_offsets": input_row_offsets}
        for index, layer in enumerate(self.layers):
            h = layer(layer_index(index), h, kv_collection, **shared)
        return self._postprocess_logits(h, input_row_offsets, return_n_logits)
