"""Times one collective at one size, and checks every element of its results."""

import functools
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from maxjax import collectives
from maxjax.collectives._launch import AXIS, Devices, joined, local_ranks, mapped, shards
from maxjax.errors import ArgumentError

COLLECTIVES = {  # nccl-tests' names, and ours
    "all_reduce": "allreduce_sum",
    "all_gather": "allgather",
    "reduce_scatter": "reduce_scatter",
    "broadcast": "distributed_broadcast",
}
ROUTES = ("shard_map", "pmap", "list")
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Row(NamedTuple):
    """One measurement, in GB/s. `wrong` is that of the worst checked iteration, if any."""

    size: int
    elements: int
    type: str
    time_us: float
    algbw: float
    busbw: float
    wrong: int | None


@dataclass(frozen=True)
class Trial:
    """A collective on the devices of all processes, at about `requested` bytes."""

    collective: str
    via: str
    devices: Devices
    dtype: np.dtype
    requested: int

    @property
    def local_devices(self) -> list[jax.Device]:
        return [self.devices[rank] for rank in local_ranks(self.devices)]

    @property
    def parts(self) -> int:
        return len(self.devices) if self.collective in ("all_gather", "reduce_scatter") else 1

    @property
    def count(self) -> int:
        """The elements in the smaller of a rank's input and output."""
        return max(self.requested // (self.parts * self.dtype.itemsize), 1)

    @property
    def size(self) -> int:
        """The bytes in the larger of them."""
        return self.count * self.parts * self.dtype.itemsize

    @property
    def largest_value(self) -> int:
        """The largest input for which every partial sum is exact, in any order."""
        is_float = jnp.issubdtype(self.dtype, jnp.floating)
        exact = 2 ** (jnp.finfo(self.dtype).nmant + 1) if is_float else np.iinfo(self.dtype).max
        is_sum = self.collective in ("all_reduce", "reduce_scatter")
        return exact // len(self.devices) if is_sum else exact

    def check_fits(self) -> None:
        """Raises in every process if any lacks the memory."""
        local = self.local_devices
        # A rank holds its input, this result and the last, and XLA's 32-bit copies in and out.
        per_rank = 3 * self.size + 2 * self.size * max(4 // self.dtype.itemsize, 1)
        on_host = (len(local) + 3) * self.size  # the inputs, and the right answer
        if local[0].platform == "cpu":  # other processes may well be on this machine too
            needs = [("the host", on_host + per_rank * len(self.devices), _host_memory())]
        else:
            needs = [("the host", on_host, _host_memory())]
            limits = {str(d): (d.memory_stats() or {}).get("bytes_limit", math.inf) for d in local}
            needs += [(device, per_rank, limit) for device, limit in limits.items()]
        short = [
            f"it needs about {need / 2**30:.1f} GiB on {place}, which has {limit / 2**30:.1f} GiB"
            for place, need, limit in needs
            if need > limit
        ]
        if from_all_processes(len(short)).any():
            reason = short[0] if short else "another process has too little"
            raise ArgumentError(
                f"{self.collective} of {self.size} bytes does not fit in memory: {reason}.\n"
                "Lower -e, or use fewer devices."
            )

    def check_is_exact(self) -> None:
        if self.largest_value < 2:
            raise ArgumentError(
                f"{self.dtype} cannot hold an exact sum over {len(self.devices)} ranks.\n"
                "Use a wider dtype, or -c 0."
            )

    def input(self, rank: int, iteration: int) -> np.ndarray:
        """Returns a rank's input, which any process can work out. No element is zero."""
        length = self.count * (self.parts if self.collective == "reduce_scatter" else 1)
        top = max(self.largest_value, 1)
        rng = np.random.default_rng([rank, iteration])
        values = rng.integers(1, top, length, np.min_scalar_type(top), endpoint=True)
        return values.astype(self.dtype)

    def inputs(self, iteration: int) -> list[np.ndarray]:
        return [self.input(rank, iteration) for rank in local_ranks(self.devices)]

    def expected(self, iteration: int) -> list[np.ndarray]:
        """Returns the right result for each rank."""
        count = len(self.devices)
        if self.collective == "all_gather":
            return [np.concatenate([self.input(r, iteration) for r in range(count)])] * count
        whole = self.input(0, iteration)
        if self.collective != "broadcast":
            for rank in range(1, count):
                whole += self.input(rank, iteration)
        return np.split(whole, count) if self.collective == "reduce_scatter" else [whole] * count


def _host_memory() -> int:
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def _route(trial: Trial) -> tuple[Callable[[list[np.ndarray]], Any], Callable[[Any], Any]]:
    """Returns what puts the local ranks' inputs on their devices, and what runs on the result."""
    devices, local = trial.devices, trial.local_devices
    place = functools.partial(jax.device_put, device=local)
    function = getattr(collectives, COLLECTIVES[trial.collective])

    def on_one_rank(x: Array) -> Array:
        return function([x], axis_name=AXIS)[0]

    if trial.via == "shard_map":
        return lambda xs: joined(place(xs), devices), mapped(on_one_rank, devices)
    if trial.via == "pmap":
        spread = jax.pmap(lambda x: x, devices=local)
        return lambda xs: spread(np.stack(xs)), jax.pmap(on_one_rank, AXIS, devices=devices)
    if trial.collective == "broadcast":
        return place, lambda xs: function(xs[0], local)
    return place, function


def from_all_processes(value: float) -> np.ndarray:
    """Returns each process's number. It is also a barrier."""
    if jax.process_count() == 1:
        return np.array([value])
    return multihost_utils.process_allgather(np.array(value))


def _seconds(trial: Trial, run: Callable[[], object], iterations: int, warmups: int) -> float:
    is_cpu = trial.devices[0].platform == "cpu"

    def repeat(times: int) -> None:
        for remaining in reversed(range(times)):
            result = run()
            if is_cpu or not remaining:  # queued CPU collectives deadlock before JAX 0.12
                jax.block_until_ready(result)

    repeat(1 + warmups)  # the first call compiles
    from_all_processes(0)
    start = time.perf_counter()
    repeat(iterations)
    return float(from_all_processes(time.perf_counter() - start).mean()) / iterations


def _wrong_elements(trial: Trial, result: Array | list[Array], iteration: int) -> int:
    parts = result if isinstance(result, list) else shards(result, trial.local_devices)
    expected = trial.expected(iteration)
    pairs = zip(parts, local_ranks(trial.devices), strict=True)
    wrong = sum(np.count_nonzero(np.asarray(x).ravel() != expected[rank]) for x, rank in pairs)
    return int(from_all_processes(int(wrong)).sum())


def measure(trial: Trial, iterations: int, warmups: int, checks: int) -> Row:
    """Returns the same row in every process."""
    load, run = _route(trial)
    seconds = _seconds(trial, functools.partial(run, load(trial.inputs(0))), iterations, warmups)
    wrong = [_wrong_elements(trial, run(load(trial.inputs(i))), i) for i in range(1, checks + 1)]
    algbw = trial.size / seconds / 1e9
    # Bus bandwidth counts the share of the bytes that has to cross each rank's link.
    others = 1 - 1 / len(trial.devices)
    share = {"all_reduce": 2 * others, "broadcast": 1.0}.get(trial.collective, others)
    busbw, worst = algbw * share, max(wrong, default=None)
    return Row(trial.size, trial.count, trial.dtype.name, seconds * 1e6, algbw, busbw, worst)
