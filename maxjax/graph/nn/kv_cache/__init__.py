"""The sizes of a paged cache of keys and values, and the inputs that it adds to a graph."""

from maxjax.graph.nn.kv_cache.cache_params import (
    KVCacheParamInterface,
    KVCacheParams,
    MultiKVCacheParams,
)
from maxjax.graph.nn.kv_cache.input_types import (
    AttentionDispatchMetadata,
    KVCacheInputs,
    KVCacheInputsPerDevice,
    PagedCacheValues,
    unflatten_ragged_attention_inputs,
)

__all__ = [
    "AttentionDispatchMetadata",
    "KVCacheInputs",
    "KVCacheInputsPerDevice",
    "KVCacheParamInterface",
    "KVCacheParams",
    "MultiKVCacheParams",
    "PagedCacheValues",
    "unflatten_ragged_attention_inputs",
]
