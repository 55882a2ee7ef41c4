"""What `AttentionWithRope` computes, for the graph layer and that of `common_layers` alike."""

from __future__ import annotations

from typing import Protocol

from maxjax._graph.value import TensorValue
from maxjax.errors import ArgumentError
from maxjax.graph import ops
from maxjax.graph.nn._paged import AnyValue, LayerCache, checked, rotated
from maxjax.graph.nn._parts import value_on
from maxjax.graph.nn._rotary import Rotary
from maxjax.graph.nn.kv_cache import KVCacheParams
from maxjax.nn._checks import count


class _Weights(Protocol):
    @property
    def wqkv(self) -> AnyValue: ...
    @property
    def wqkv_bias(self) -> AnyValue | None: ...
    @property
    def q_norm_weight(self) -> AnyValue: ...
    @property
    def k_norm_weight(self) -> AnyValue: ...


class Attending:
    """The layer's settings, and its work up to `o_proj`. A subclass has the weights."""

    def _set_up(
        self,
        rope: Rotary,
        heads: int,
        key_heads: int,
        hidden_size: int,
        kv_params: KVCacheParams,
        scale: float | None,
        has_bias: bool,
        stacked_qkv: bool,
        clip_qkv: float | None,
        use_qk_norm: bool,
        rms_norm_eps: float,
    ) -> tuple[int, int]:
        """Returns the widths of the queries and of the keys."""
        owner = type(self).__name__
        if stacked_qkv and (has_bias or clip_qkv):
            raise ArgumentError(f"{owner}: stacked_qkv takes neither has_bias nor clip_qkv.")
        self.n_heads = count(self, "num_attention_heads", heads, least=1)
        self.num_key_value_heads = count(self, "num_key_value_heads", key_heads, least=1)
        if heads % key_heads:
            raise ArgumentError(
                f"{owner}: num_key_value_heads must divide the {heads} heads, got {key_heads}."
            )
        self.rope, self.kv_params, self.hidden_size = rope, kv_params, hidden_size
        self.scale = kv_params.head_dim**-0.5 if scale is None else scale
        self.has_bias, self.stacked_qkv, self.clip_qkv = has_bias, stacked_qkv, clip_qkv
        self.use_qk_norm, self.rms_norm_eps = use_qk_norm, rms_norm_eps
        return heads * kv_params.head_dim, key_heads * kv_params.head_dim

    def _attend(
        self, weights: _Weights, x: AnyValue, cache: LayerCache, freqs_cis: AnyValue
    ) -> TensorValue:
        """Gives what the kernels would in turn, but stores the keys only once they are final."""
        x = checked("x", x, 2)
        rows, width = x.shape[0], self.n_heads * cache.head_dim
        parts = cache.project(x, weights.wqkv, weights.wqkv_bias, width)
        if self.clip_qkv:
            parts = [ops.clamp(part, -self.clip_qkv, self.clip_qkv) for part in parts]
        query, keys, values = cache.by_head(parts[0]), *parts[1:]
        if self.use_qk_norm:
            query = self._normalized(query, weights.q_norm_weight)
            keys = self._normalized(keys, weights.k_norm_weight)
        angles = cache.at_positions(checked("freqs_cis", freqs_cis, 2), rows)
        query, keys = (rotated(part, angles, self.rope.interleaved) for part in (query, keys))
        cache.store(keys, values)
        return cache.attend(query, scale=self.scale).reshape([rows, width])

    def _normalized(self, heads: TensorValue, weight: AnyValue) -> TensorValue:
        weight = value_on(heads.device, weight)
        return ops.rms_norm(heads, weight, self.rms_norm_eps, multiply_before_cast=True)
