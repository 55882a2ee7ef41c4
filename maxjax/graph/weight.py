"""`Weight` and `ShardingStrategy`, at MAX's import path."""

from maxjax._graph.sharding import ShardingStrategy, _compute_shard_range  # noqa: F401
from maxjax._graph.weight import Weight, _Shard, constant_external  # noqa: F401  (pickles)

__all__ = ["ShardingStrategy", "Weight"]
