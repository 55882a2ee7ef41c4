"""The attention layer."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

from maxjax import functional as F
from maxjax import random
from maxjax._dispatch.handles import described, shape_of
from maxjax._kit.shapes import is_tensor, show
from maxjax._types.habits import explains_bad_calls
from maxjax.dtype import DType
from maxjax.errors import ArgumentError, ShapeError
from maxjax.nn._checks import count
from maxjax.nn.linear import Linear
from maxjax.nn.module import Module
from maxjax.ops.attention import check_mask
from maxjax.ops.dropout import check_probability
from maxjax.tensor import Tensor

__all__ = ["MultiheadAttention"]


class MultiheadAttention(Module[..., Any]):
    """Attends from a `[batch, length, embed_dim]` sequence to itself, or to another.

    Call it as `layer(query, key=query, value=key, *, mask=None, is_causal=False)`. The last two are
    those of `F.scaled_dot_product_attention`: a mask is true where a query may see a key. To keep
    keys and values between calls, use the two halves, `keys_and_values` and `attend`.

    Args:
        dropout: The probability of dropping an attention weight while training. Under `jax.jit`
            it needs `random.using_key`.
        bias: Whether the four projections have biases.
        key_bias: Overrules `bias` for `k_proj`. Whisper has none there.
        num_kv_heads: A divisor of `num_heads`, for groups of heads that share keys and values.
        kdim: The width of `key`, if it is not `embed_dim`.
        vdim: The width of `value`, if it is not that of `key`.
        head_dim: The size of each head, if it is not `embed_dim // num_heads`.
        scale: The factor of the scores, if it is not `head_dim ** -0.5`. T5 has 1.

    Attributes:
        q_proj: A `Linear`, as are `k_proj`, `v_proj` and `out_proj`.

    Example:
        >>> from maxjax import nn
        >>> layer, x = nn.MultiheadAttention(8, 2), Tensor.ones([1, 3, 8])
        >>> print(layer(x, is_causal=True).shape, layer(x, Tensor.ones([1, 5, 8])).shape)
        [1, 3, 8] [1, 3, 8]
    """

    scale: float | None = None  # also for the layers in pickles that have none

    @explains_bad_calls
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        key_bias: bool | None = None,
        num_kv_heads: int | None = None,
        kdim: int | None = None,
        vdim: int | None = None,
        head_dim: int | None = None,
        scale: float | None = None,
    ) -> None:
        self.embed_dim = count(self, "embed_dim", embed_dim, least=1)
        self.num_heads = count(self, "num_heads", num_heads, least=1)
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        self.num_kv_heads = count(self, "num_kv_heads", num_kv_heads, least=1)
        self.dropout = check_probability(dropout, "MultiheadAttention: dropout")
        divisions = [("num_heads", "embed_dim")] if head_dim is None else []
        for part, whole in *divisions, ("num_kv_heads", "num_heads"):
            if getattr(self, whole) % getattr(self, part):
                raise ArgumentError(
                    f"MultiheadAttention: {part} must divide {whole}, {getattr(self, whole)}, "
                    f"got {getattr(self, part)}."
                )
        head_dim = self.embed_dim // self.num_heads if head_dim is None else head_dim
        self.head_dim = count(self, "head_dim", head_dim, least=1)
        if scale is not None:
            if not (isinstance(scale, numbers.Real) and math.isfinite(scale)):
                raise ArgumentError(
                    f"MultiheadAttention: scale must be a finite number, got {scale!r}."
                )
            self.scale = float(scale)
        kdim = self.embed_dim if kdim is None else count(self, "kdim", kdim)
        vdim = kdim if vdim is None else count(self, "vdim", vdim)
        inner, shared = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        self.q_proj = Linear(embed_dim, inner, bias=bias)
        self.k_proj = Linear(kdim, shared, bias=bias if key_bias is None else key_bias)
        self.v_proj = Linear(vdim, shared, bias=bias)
        self.out_proj = Linear(inner, embed_dim, bias=bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        pair = self.keys_and_values(query if key is None else key, value)
        return self.attend(query, *pair, mask=mask, is_causal=is_causal)

    def keys_and_values(self, key: Tensor, value: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Projects a sequence, or two, each to `[batch, length, num_kv_heads, head_dim]`."""
        value = key if value is None else value
        return (
            self._heads(self.k_proj, key, self.num_kv_heads),
            self._heads(self.v_proj, value, self.num_kv_heads),
        )

    def attend(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        *,
        mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """Attends from `query` to what `keys_and_values` gave, or to a cache of that."""
        queries = self._heads(self.q_proj, query, self.num_heads)
        if self.dropout and self.training:
            mixed = self._with_dropout(queries, keys, values, mask, is_causal)
        else:
            mixed = F.scaled_dot_product_attention(
                queries, keys, values, mask=mask, is_causal=is_causal, scale=self.scale
            )
        width = self.num_heads * self.head_dim
        return self.out_proj(F.reshape(mixed, [*shape_of(mixed)[:2], width]))

    def _heads(self, projection: Linear, x: Tensor, heads: int) -> Tensor:
        if is_tensor(x) and len(shape_of(x)) != 3:
            raise ShapeError(
                "MultiheadAttention: each input must be [batch, length, width], got shape "
                f"{show(shape_of(x))}."
            )
        return F.reshape(projection(x), [*shape_of(x)[:2], heads, self.head_dim])

    def _with_dropout(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, is_causal: bool
    ) -> Tensor:
        """Computes attention step by step, since the single op does not expose its weights."""
        dtype, group = queries.dtype, self.num_heads // self.num_kv_heads
        wide = DType.float64 if DType(dtype) is DType.float64 else DType.float32
        keys, values = (F.repeat_interleave(x, group, 2) for x in (keys, values))
        queries, keys, values = (
            F.transpose(F.cast(x, wide), 1, 2) for x in (queries, keys, values)
        )
        scale = self.head_dim**-0.5 if self.scale is None else self.scale
        scores = queries @ F.transpose(keys, 2, 3) * scale
        if mask is not None:
            mask = F.constant(mask)
            check_mask(described(mask), shape_of(scores))
            is_bool = DType(mask.dtype) is DType.bool
            scores = F.where(mask, scores, -math.inf) if is_bool else scores + F.cast(mask, wide)
        if is_causal:
            rows, columns = (F.arange(0, size, dtype=DType.int32) for size in shape_of(scores)[2:])
            scores = F.where(F.unsqueeze(rows, 1) >= columns, scores, -math.inf)
        is_blind = F.all(scores == -math.inf, -1, keepdims=True)
        weights = F.where(is_blind, 0, F.softmax(F.where(is_blind, 0, scores)))
        return F.cast(F.transpose(random.dropout(weights, self.dropout) @ values, 1, 2), dtype)

    def __rich_repr__(self) -> Iterable[object]:
        yield "embed_dim", self.embed_dim
        yield "num_heads", self.num_heads
        yield "dropout", self.dropout, 0.0
        yield "num_kv_heads", self.num_kv_heads, self.num_heads
        yield "head_dim", self.head_dim, self.embed_dim / self.num_heads
        yield "scale", self.scale, None
