"""`Weight` and `ShardingStrategy`, at MAX's import path."""

from maxjax._graph.sharding import ShardingStrategy
from maxjax._graph.weight import Weight, _Shard, constant_external  # noqa: F401  (pickles)

__all__ = ["ShardingStrategy", "Weight"]
