"""Collectives across devices and processes. `python -m maxjax.collectives` tests them."""

from maxjax.collectives._functions import (
    allgather,
    allreduce_sum,
    distributed_broadcast,
    reduce_scatter,
)
from maxjax.collectives._signals import Signals

__all__ = ["Signals", "allgather", "allreduce_sum", "distributed_broadcast", "reduce_scatter"]
