"""Collectives across devices and processes. `python -m maxjax.collectives` tests them."""

from maxjax.collectives._functions import (
    all_to_all,
    allgather,
    allreduce,
    allreduce_sum,
    collective_permute,
    distributed_broadcast,
    reduce_scatter,
)
from maxjax.collectives._signals import Signals
from maxjax.collectives._spreading import distributed_scatter, parallel, shard_and_stack

permute = collective_permute

__all__ = [
    "Signals",
    "all_to_all",
    "allgather",
    "allreduce",
    "allreduce_sum",
    "collective_permute",
    "distributed_broadcast",
    "distributed_scatter",
    "parallel",
    "permute",
    "reduce_scatter",
    "shard_and_stack",
]
