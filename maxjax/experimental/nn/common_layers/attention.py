"""Attention with rotary positions, on a paged cache."""

from maxjax import functional as F
from maxjax.errors import UsageError
from maxjax.experimental.nn.common_layers.rotary_embedding import RotaryEmbedding
from maxjax.graph.nn._paged import LayerCache
from maxjax.graph.nn.attention._attending import Attending
from maxjax.graph.nn.kv_cache import KVCacheParams, PagedCacheValues
from maxjax.graph.nn.transformer.transformer import layer_index
from maxjax.nn import Linear, Module
from maxjax.nn._checks import count
from maxjax.tensor import Tensor

__all__ = ["AttentionWithRope"]


class AttentionWithRope(Attending, Module[..., Tensor]):
    """As `graph.nn.AttentionWithRope`, on Tensors. It knows its layer, and reads `rope.freqs_cis`.

    With `stacked_qkv`, the `Linear` `qkv_proj` takes the place of three. With `use_qk_norm`, it has
    the parameters `q_norm_weight` and `k_norm_weight`, ones at first.
    """

    rope: RotaryEmbedding

    def __init__(
        self,
        *,
        rope: RotaryEmbedding,
        num_attention_heads: int,
        num_key_value_heads: int,
        hidden_size: int,
        kv_params: KVCacheParams,
        layer_idx: int,
        scale: float | None = None,
        has_bias: bool = False,
        stacked_qkv: bool = False,
        clip_qkv: float | None = None,
        use_qk_norm: bool = False,
        rms_norm_eps: float = 1e-6,
    ) -> None:
        options = scale, has_bias, stacked_qkv, clip_qkv, use_qk_norm, rms_norm_eps
        queries, keys = self._set_up(
            rope, num_attention_heads, num_key_value_heads, hidden_size, kv_params, *options
        )
        self.layer_idx = count(self, "layer_idx", layer_idx)
        if stacked_qkv:
            self.qkv_proj = Linear(hidden_size, queries + 2 * keys, bias=False)
        else:
            self.q_proj = Linear(hidden_size, queries, bias=has_bias)
            self.k_proj = Linear(hidden_size, keys, bias=has_bias)
            self.v_proj = Linear(hidden_size, keys, bias=has_bias)
        self.o_proj = Linear(queries, hidden_size, bias=False)
        if use_qk_norm:
            self.q_norm_weight = Tensor.ones([kv_params.head_dim])
            self.k_norm_weight = Tensor.ones([kv_params.head_dim])

    @property
    def wqkv(self) -> Tensor:
        """The weights of the queries, the keys and the values, joined along their rows."""
        if self.stacked_qkv:
            return self.qkv_proj.weight
        return F.concat([self.q_proj.weight, self.k_proj.weight, self.v_proj.weight])

    @property
    def wqkv_bias(self) -> Tensor | None:
        """Their biases, joined likewise, or None."""
        if not self.has_bias:
            return None
        return F.concat([self.q_proj.bias, self.k_proj.bias, self.v_proj.bias])

    def forward(self, x: Tensor, kv_collection: PagedCacheValues, **kwargs: Tensor) -> Tensor:
        """Takes and returns `[tokens, hidden_size]`. It needs the keyword `input_row_offsets`."""
        if "input_row_offsets" not in kwargs:
            raise UsageError(f"{type(self).__name__} needs the keyword input_row_offsets.")
        cache = LayerCache(kv_collection, layer_index(self.layer_idx), kwargs["input_row_offsets"])
        return self.o_proj(Tensor(self._attend(self, x, cache, self.rope.freqs_cis)))
