"""MAX's `max.kv_cache`: owns the pages of a cache, for a loop that runs a `max.nn` model."""

from maxjax.kv_cache._manager import InsufficientBlocksError, PagedKVCacheManager, load_kv_manager

__all__ = ["InsufficientBlocksError", "PagedKVCacheManager", "load_kv_manager"]
