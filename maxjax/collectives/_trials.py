"""Times one collective at one size, and checks every element of its results."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from maxjax import collectives
from maxjax.collectives._launch import AXIS, joined, local_ranks, mapped, shards
from maxjax.errors import ArgumentError

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast")
ROUTES = ("shard_map", "pmap", "list")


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
    devices: tuple[Any, ...]
    dtype: np.dtype
    requested: int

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
    def bus_factor(self) -> float:
        """The share of `size` that has to cross each rank's link."""
        others = 1 - 1 / len(self.devices)
        return {"all_reduce": 2 * others, "broadcast": 1.0}.get(self.collective, others)

    @property
    def largest_value(self) -> int:
        """The largest input for which every partial sum is exact, in any order."""
        is_float = jnp.issubdtype(self.dtype, jnp.floating)
        exact = 2 ** (jnp.finfo(self.dtype).nmant + 1) if is_float else np.iinfo(self.dtype).max
        is_sum = self.collective in ("all_reduce", "reduce_scatter")
        return exact // len(self.devices) if is_sum else exact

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


class _Route(NamedTuple):
    """How a trial is run: `run(load(inputs))`, and `unload` gives each local rank's result."""

    load: Callable[[list[np.ndarray]], Any]
    run: Callable[[Any], Any]
    unload: Callable[[Any], Sequence[Array]]


def _call(collective: str, inputs: list[Array], devices: Any = None, axis_name: Any = None) -> Any:
    if collective == "broadcast":
        return collectives.distributed_broadcast(inputs[0], devices, axis_name=axis_name)
    function: Any = {
        "all_reduce": collectives.allreduce_sum,
        "all_gather": collectives.allgather,
        "reduce_scatter": collectives.reduce_scatter,
    }[collective]
    return function(inputs, axis_name=axis_name)


def _route(trial: Trial) -> _Route:
    devices = trial.devices
    local = [devices[rank] for rank in local_ranks(devices)]

    def on_one_rank(x: Array) -> Array:
        return _call(trial.collective, [x], axis_name=AXIS)[0]

    def place(inputs: list[np.ndarray]) -> list[Array]:
        return jax.device_put(inputs, local)

    if trial.via == "list":
        return _Route(place, lambda inputs: _call(trial.collective, inputs, local), list)
    if trial.via == "pmap":
        spread = jax.pmap(lambda x: x, devices=local)
        return _Route(
            lambda inputs: spread(np.stack(inputs)),
            jax.pmap(on_one_rank, AXIS, devices=devices),
            lambda whole: shards(whole, local),
        )
    return _Route(
        lambda inputs: joined(place(inputs), devices),
        mapped(on_one_rank, devices),
        lambda whole: shards(whole, local),
    )


def from_all_processes(value: float) -> np.ndarray:
    """Returns each process's number. It is also a barrier."""
    if jax.process_count() == 1:
        return np.array([value])
    return multihost_utils.process_allgather(np.array(value))


def _seconds(trial: Trial, route: _Route, iterations: int, warmups: int) -> float:
    inputs = route.load([trial.input(rank, 0) for rank in local_ranks(trial.devices)])
    is_cpu = trial.devices[0].platform == "cpu"

    def repeat(times: int) -> None:
        for remaining in reversed(range(times)):
            result = route.run(inputs)
            if is_cpu or not remaining:  # queued CPU collectives deadlock before JAX 0.12
                jax.block_until_ready(result)

    repeat(1 + warmups)  # the first call compiles
    from_all_processes(0)
    start = time.perf_counter()
    repeat(iterations)
    return float(from_all_processes(time.perf_counter() - start).mean()) / iterations


def _wrong_elements(trial: Trial, route: _Route, iteration: int) -> int:
    ranks = local_ranks(trial.devices)
    results = route.unload(route.run(route.load([trial.input(r, iteration) for r in ranks])))
    expected = trial.expected(iteration)
    wrong = sum(
        np.count_nonzero(np.asarray(result).ravel() != expected[rank])
        for result, rank in zip(results, ranks, strict=True)
    )
    return int(from_all_processes(int(wrong)).sum())


def measure(trial: Trial, iterations: int, warmups: int, checks: int) -> Row:
    """Returns the same row in every process."""
    route = _route(trial)
    seconds = _seconds(trial, route, iterations, warmups)
    wrong = [_wrong_elements(trial, route, iteration) for iteration in range(1, checks + 1)]
    algbw = trial.size / seconds / 1e9
    return Row(
        size=trial.size,
        elements=trial.count,
        type=trial.dtype.name,
        time_us=seconds * 1e6,
        algbw=algbw,
        busbw=algbw * trial.bus_factor,
        wrong=max(wrong, default=None),
    )
