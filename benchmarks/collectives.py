"""The list form of the collectives, against a hand-written jitted `shard_map`, at 16 MB a rank.

Run: JAX_NUM_CPU_DEVICES=4 python -m benchmarks collectives
"""

import functools
import sys
from collections.abc import Iterator

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.harness import Comparison, check_agreement, time_calls
from maxjax import Tensor
from maxjax import functional as F

ELEMENTS = 2**22
LIMIT = 1.15
PEERS = {
    F.allreduce_sum: lambda x: lax.psum(x, "d"),
    F.allgather: lambda x: lax.all_gather(x, "d", tiled=True),
    F.reduce_scatter: lambda x: lax.psum_scatter(x, "d", tiled=True),
}


def run() -> Iterator[Comparison]:
    devices = jax.local_devices()
    if len(devices) < 2:
        print("collectives need two devices: set JAX_NUM_CPU_DEVICES=4", file=sys.stderr)
        return
    shape = len(devices), ELEMENTS - ELEMENTS % len(devices)
    values = np.random.default_rng(0).random(shape, np.float32)
    mesh, spec = Mesh(np.array(devices), ("d",)), PartitionSpec("d")
    whole = jax.device_put(values.ravel(), NamedSharding(mesh, spec))
    tensors = [Tensor(shard.data) for shard in whole.addressable_shards]
    for function, peer in PEERS.items():
        by_hand = jax.jit(jax.shard_map(peer, mesh=mesh, in_specs=spec, out_specs=spec))
        calls = {
            "maxjax": functools.partial(function, tensors),
            "shard_map": functools.partial(by_hand, whole),
        }
        name = f"{function.__name__}, 16 MB on each of {len(devices)} devices"
        last = by_hand(whole).block_until_ready().addressable_shards[-1].data
        check_agreement(name, {"maxjax": function(tensors)[-1], "shard_map": last})
        yield Comparison(name, time_calls(calls, rounds=21), {"shard_map": LIMIT})
