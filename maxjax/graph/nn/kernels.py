"""MAX's kernels for a paged cache and for experts, as calls of `F.paged_attention` and its like.

The tokens of all sequences lie end to end, and `input_row_offsets`, uint32 `[sequences + 1]`, says
where each starts. `layer_idx` is a uint32 scalar on any device. Stores happen in program order.
"""

import itertools
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from maxjax._dispatch.define import named_in_errors
from maxjax._graph.value import TensorValue
from maxjax._types.dim import DimLike
from maxjax.dtype import DType
from maxjax.errors import ArgumentError, ShapeError
from maxjax.graph import ops
from maxjax.graph.nn._left_out import refuse
from maxjax.graph.nn._paged import LayerCache, checked, rotated
from maxjax.graph.nn._parts import value_on
from maxjax.graph.nn._recorded import back_on
from maxjax.graph.nn.attention.mask_config import MHAMaskVariant
from maxjax.graph.nn.kv_cache import KVCacheParams, PagedCacheValues
from maxjax.nn._checks import count

__all__ = [
    "MHAMaskVariant",
    "flash_attention_ragged",
    "fused_qk_ragged_rope",
    "fused_qkv_ragged_matmul",
    "fused_qkv_ragged_matmul_scaled_float8",
    "grouped_matmul_ragged",
    "moe_create_indices",
    "quantize_dynamic_scaled_float8",
    "quantize_static_scaled_float8",
    "rms_norm_key_cache",
]


@named_in_errors
def fused_qkv_ragged_matmul(
    kv_params: KVCacheParams,
    input: TensorValue,
    input_row_offsets: TensorValue,
    wqkv: TensorValue,
    kv_collection: PagedCacheValues,
    layer_idx: TensorValue,
    n_heads: int,
    bias: TensorValue | None = None,
    _output_dim: int | None = None,
) -> TensorValue:
    """Computes `input @ wqkv.T + bias`, stores its keys and values, and returns its queries.

    Args:
        input: `[tokens, hidden]`.
        wqkv: The rows of the queries, the keys and the values, in the dtype of `input`.
        n_heads: The query heads on this device. The result is `[tokens, n_heads * head_dim]`.
        _output_dim: The width of the queries, if it is another.
    """
    cache, x = LayerCache(kv_collection, layer_idx, input_row_offsets), checked("input", input, 2)
    wqkv = checked("wqkv", wqkv, 2, x.dtype)
    bias = None if bias is None else checked("bias", bias, 1, x.dtype)
    width = n_heads * kv_params.head_dim if _output_dim is None else _output_dim
    query, keys, values = cache.project(x, wqkv, bias, width)
    cache.store(keys, values)
    return query


@named_in_errors
def rms_norm_key_cache(
    kv_params: KVCacheParams,
    kv_collection: PagedCacheValues,
    gamma: TensorValue,
    epsilon: float,
    layer_idx: TensorValue,
    total_seq_len: DimLike,
    input_row_offsets: TensorValue,
    weight_offset: float,
    rms_norm_cols: int | None = None,
    multiply_before_cast: bool = True,
    per_head_norm: bool = True,
) -> None:
    """Applies `F.rms_norm` in place to the keys of the `total_seq_len` new tokens.

    Args:
        gamma: In the cache's dtype. A shorter one normalizes only the leading channels.
        rms_norm_cols: The length of `gamma`. It is needed if that is less than a head.
        per_head_norm: If false, all of a token's heads on this device are normalized as one row.
    """
    cache = LayerCache(kv_collection, layer_idx, input_row_offsets)
    gamma = value_on(cache.device, checked("gamma", gamma, 1, cache.dtype))
    columns, width = int(gamma.shape[0]), cache.head_dim * (1 if per_head_norm else cache.heads)
    if columns > width:
        raise ShapeError(f"gamma must have at most {width} elements, got {columns}.")
    if per_head_norm and columns != (width if rms_norm_cols is None else rms_norm_cols):
        raise ShapeError(
            f"gamma has {columns} elements, but a head has {width} and rms_norm_cols is "
            f"{rms_norm_cols}.\nPass rms_norm_cols={columns}, or per_head_norm=False."
        )
    keys = cache.new_keys(total_seq_len)
    rows = keys if per_head_norm else keys.flatten(1)
    leading, *rest = ops.split(rows, [columns, width - columns], -1) if columns < width else [rows]
    scaled = ops.rms_norm(
        leading, gamma, float(epsilon), float(weight_offset), multiply_before_cast
    )
    cache.store((ops.concat([scaled, *rest], -1) if rest else scaled).reshape(keys.shape))


@named_in_errors
def fused_qk_ragged_rope(
    kv_params: KVCacheParams,
    input: TensorValue,
    input_row_offsets: TensorValue,
    kv_collection: PagedCacheValues,
    freqs_cis: TensorValue,
    layer_idx: TensorValue,
    interleaved: bool = True,
    position_ids: TensorValue | None = None,
    mrope_section: Sequence[int] | None = None,
) -> TensorValue:
    """Rotates the new tokens' keys in the cache, and returns their queries rotated.

    Args:
        input: The queries, `[tokens, heads, head_dim]`.
        freqs_cis: A row for each position, with each pair's cosine and then its sine. A narrower
            one turns only the last channels.
        interleaved: Pairs are adjacent. Otherwise `i` pairs with `i + head_dim / 2`.
        position_ids: uint32 `[sections, tokens]`: rows of the table, in place of the positions.
        mrope_section: How many pairs read each section. Any others read the first.
    """
    cache, x = LayerCache(kv_collection, layer_idx, input_row_offsets), checked("input", input, 3)
    table, rows = checked("freqs_cis", freqs_cis, 2), x.shape[0]
    if position_ids is not None:
        ids = checked("position_ids", position_ids, 2, DType.uint32)
        ids = ids.rebind([ids.shape[0], rows], "position_ids needs a column for each token")
        angles = _by_section(table.to(cache.device), ids, mrope_section)
    elif mrope_section is not None:
        raise ArgumentError("mrope_section needs position_ids.")
    else:
        angles = cache.at_positions(table, rows)
    cache.store(rotated(cache.new_keys(rows), angles, interleaved))
    return rotated(x, angles, interleaved)


def _by_section(table: TensorValue, ids: TensorValue, pairs: Sequence[int] | None) -> TensorValue:
    ends = list(itertools.accumulate(pairs or []))
    if ends and ids.shape[0] != len(ends):
        raise ShapeError(f"position_ids must have {len(ends)} sections, got shape {ids.shape}.")
    sections = np.searchsorted(ends, np.arange(int(table.shape[1])) // 2, "right")
    positions = ops.gather(ids, np.where(sections < len(ends), sections, 0), 0)
    return ops.take_along_axis(table, positions.transpose(0, 1), 0)


@named_in_errors
def flash_attention_ragged(
    kv_params: KVCacheParams,
    input: TensorValue,
    input_row_offsets: TensorValue,
    kv_collection: PagedCacheValues,
    layer_idx: TensorValue,
    mask_variant: MHAMaskVariant,
    scale: float,
    local_window_size: int = -1,
    sink_weights: TensorValue | None = None,
) -> TensorValue:
    """Attends from each new token to what the cache holds of its sequence, the new keys included.

    Args:
        input: The queries, `[tokens, heads, head_dim]`, in the cache's dtype. The result is alike.
        local_window_size: The length of the sliding window or of a chunk. Other masks ignore it.
        sink_weights: `[heads]`. Each is a score that joins its head's softmax, and has no value.
    """
    cache = LayerCache(kv_collection, layer_idx, input_row_offsets)
    query = checked("input", input, 3, cache.dtype)
    if kv_collection.dispatch_metadata is None:
        raise ArgumentError("kv_collection needs its dispatch_metadata.")
    mask, sinks = _mask(mask_variant, local_window_size), value_on(cache.device, sink_weights)
    return cache.attend(query, scale=float(scale), sinks=sinks, **mask)


def _mask(variant: MHAMaskVariant, window: int) -> dict[str, int]:
    """Returns the keywords of `F.paged_attention` for a mask."""
    if variant not in list(MHAMaskVariant):
        raise ArgumentError(f"mask_variant must be an MHAMaskVariant, got {variant!r}.")
    if variant in (MHAMaskVariant.CAUSAL_MASK, MHAMaskVariant.NULL_MASK):
        return {"is_causal": variant == MHAMaskVariant.CAUSAL_MASK}
    size = count(MHAMaskVariant(variant).name, "local_window_size", window, least=1)
    return {"chunk" if variant == MHAMaskVariant.CHUNKED_CAUSAL_MASK else "window": size}


@named_in_errors
def moe_create_indices(
    topk_ids: TensorValue, num_local_experts: int
) -> tuple[TensorValue, TensorValue, TensorValue, TensorValue, TensorValue]:
    """Groups the positions of `topk_ids`, int32 `[rows]`, by expert. Every expert has a group.

    Returns:
        The positions in the order of their groups; where each group starts, and the last ends; the
        inverse of that order; each group's expert, in int32; and the size of the largest group
        with the count of groups. The others are uint32.
    """
    ids = checked("topk_ids", topk_ids, 1, DType.int32)
    groups = count("experts", "num_local_experts", num_local_experts, least=1)
    experts = ops.constant(np.arange(groups), DType.int32, ids.device)
    # The lookup refuses an expert that does not exist. The cast keeps one below 0 from wrapping.
    ids = ops.gather(experts, ids.cast(DType.uint32), 0)
    order, sizes = ops.argsort(ids), ops.bincount(ids, length=groups)
    starts = ops.pad(ops.cumsum(sizes, 0), [1, 0])
    stats = ops.pad(ops.max(sizes), [0, 1], value=groups)
    order, starts, restore, stats = (
        x.cast(DType.uint32) for x in (order, starts, ops.argsort(order), stats)
    )
    return order, starts, restore, experts, stats


@named_in_errors
def grouped_matmul_ragged(
    hidden_states: TensorValue,
    weight: TensorValue,
    expert_start_indices: TensorValue,
    expert_ids: TensorValue,
    expert_usage_stats_host: TensorValue,
) -> TensorValue:
    """Multiplies each group of `[rows, in]` by the transpose of its expert's matrix.

    Args:
        weight: `[experts, out, in]`.
        expert_start_indices: With the next two, as `moe_create_indices` gives them. Rows in no
            group give zeros, as do those whose expert is -1.
    """
    x, weight = checked("hidden_states", hidden_states, 2), checked("weight", weight, 3)
    starts = checked("expert_start_indices", expert_start_indices, 1).cast(DType.int64)
    ids = checked("expert_ids", expert_ids, 1)
    stats = back_on(x.device, checked("expert_usage_stats_host", expert_usage_stats_host, 1))
    if weight.shape[2] != x.shape[1] or weight.shape[0] != ids.shape[0]:
        raise ShapeError(
            f"weight must be [{ids.shape[0]}, out, {x.shape[1]}], to match expert_ids and "
            f"hidden_states, got {weight.shape}."
        )
    starts = starts.rebind([ids.shape[0] + 1], "the groups need one more start than expert_ids")
    rows, groups = (ops.range(0, y.shape[0], dtype=DType.int64, device=x.device) for y in (x, ids))
    is_in = (rows.unsqueeze(1) >= starts[:-1]) & (rows.unsqueeze(1) < starts[1:])
    is_in = is_in & (groups < stats[1].cast(DType.int64))
    experts = ops.max(ops.where(is_in, ids, -1), axis=1, keepdims=False)
    products = ops.grouped_matmul(x, value_on(x.device, weight), ops.max(experts, 0))
    return ops.where(experts.unsqueeze(1) >= 0, products, 0).cast(x.dtype)


def fused_qkv_ragged_matmul_scaled_float8(*args: object, **kwargs: object) -> NoReturn:
    """Left out: it raises when it is called."""
    refuse("fused_qkv_ragged_matmul_scaled_float8")


def quantize_dynamic_scaled_float8(*args: object, **kwargs: object) -> NoReturn:
    """Left out: it raises when it is called."""
    refuse("quantize_dynamic_scaled_float8")


def quantize_static_scaled_float8(*args: object, **kwargs: object) -> NoReturn:
    """Left out: it raises when it is called."""
    refuse("quantize_static_scaled_float8")
