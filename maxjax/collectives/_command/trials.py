"""One collective at one size: its counts, its inputs and their right results."""

import functools
import math
import os
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from maxjax.collectives._command import progress
from maxjax.collectives._command.job import from_all_processes, hosts
from maxjax.collectives._launch import Devices, local_ranks
from maxjax.errors import ArgumentError

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all", "sendrecv")
ROUTES = ("shard_map", "pmap", "list")
OPS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum, "avg": np.add}
_IN_PARTS = ("all_gather", "reduce_scatter", "all_to_all")
_ALIGNMENT = 16  # bytes, of each rank's part
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def place_of(device: jax.Device) -> str:
    return f"process {device.process_index}, {device} on {hosts()[device.process_index]}"


@dataclass(frozen=True)
class Trial:
    """A collective on the devices of all processes, at about `requested` bytes."""

    collective: str
    via: str
    devices: Devices
    dtype: np.dtype
    requested: int
    op: str = "sum"
    root: int = 0
    link: tuple[int, int] | None = None  # the one source and target of a sendrecv

    def __str__(self) -> str:
        if self.link:
            return "link {} -> {}".format(*self.link)
        op = f" ({self.op})" if self.collective == "all_reduce" else ""
        return f"{self.collective}{op} of {self.size} bytes of {self.dtype}"

    @property
    def name(self) -> str:
        return "pairs" if self.link else self.collective

    def place(self, rank: int) -> str:
        return place_of(self.devices[rank])

    def columns(self) -> dict[str, int | str]:
        """Returns what tells this trial from the others, as nccl-tests prints it."""
        columns: dict[str, int | str] = {
            "size": self.size,
            "count": self.count,
            "type": self.dtype.name,
            "redop": self.op if self.reduces else "none",
            "root": self.root if self.collective == "broadcast" else -1,
        }
        return columns | dict(zip(("source", "target"), self.link or (), strict=False))

    @property
    def reduces(self) -> bool:
        return self.collective in ("all_reduce", "reduce_scatter")

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """Who sends to whom in a sendrecv."""
        count = len(self.devices)
        return [self.link] if self.link else [(rank, (rank + 1) % count) for rank in range(count)]

    @property
    def bus_factor(self) -> float:
        """The share of the bytes that has to cross each rank's link."""
        others = 1 - 1 / len(self.devices)
        if self.collective == "all_reduce":
            return 2 * others
        return others if self.collective in _IN_PARTS else 1.0

    @property
    def local_devices(self) -> list[jax.Device]:
        return [self.devices[rank] for rank in local_ranks(self.devices)]

    @property
    def parts(self) -> int:
        return len(self.devices) if self.collective in _IN_PARTS else 1

    @property
    def count(self) -> int:
        """The elements in one part, which is never empty."""
        unit = _ALIGNMENT // self.dtype.itemsize if self.collective in _IN_PARTS else 1
        return max(self.requested // (self.parts * self.dtype.itemsize * unit), 1) * unit

    @property
    def size(self) -> int:
        """The bytes in the larger of a rank's input and output."""
        return self.count * self.parts * self.dtype.itemsize

    @property
    def _is_float(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def _exact(self) -> int:
        """The dtype holds every whole number up to this."""
        return (
            2 ** (jnp.finfo(self.dtype).nmant + 1) if self._is_float else np.iinfo(self.dtype).max
        )

    @property
    def largest_value(self) -> int:
        """The largest input for which every partial result is exact, in any order."""
        if not self.reduces or self.op in ("min", "max"):
            return self._exact
        if self.op == "prod":
            return 3
        # The rounding that a mean is allowed has to stay under 1.
        return self._exact // max(len(self.devices), 8 if self.op == "avg" else 1)

    def check_fits(self) -> None:
        """Raises in every process if any lacks the memory."""
        local = self.local_devices
        # A rank holds its input, this result and the last, and XLA's 32-bit copies in and out.
        per_rank = 3 * self.size + 2 * self.size * max(4 // self.dtype.itemsize, 1)
        per_rank += self.size * len(self.devices) * (self.op == "prod")  # it gathers
        on_host = (len(local) + 3) * self.size  # the inputs, and the right answer
        on_host += self.size * len(self.devices) * (self.collective in ("all_to_all", "sendrecv"))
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
        progress.step()  # a check works out every rank's, which is slow in a large job
        length = self.count * (1 if self.collective == "all_gather" else self.parts)
        top = max(self.largest_value, 1)
        rng = np.random.default_rng([rank, iteration])
        values = rng.integers(1, top, length, np.min_scalar_type(top), endpoint=True)
        if self.op == "prod":  # the ranks take turns, so that an element has few factors
            turns = (np.arange(length) + rank) % len(self.devices)
            values[turns >= int(math.log(self._exact, top))] = 1
        return values.astype(self.dtype)

    def inputs(self, iteration: int) -> list[np.ndarray]:
        return [self.input(rank, iteration) for rank in local_ranks(self.devices)]

    def expected(self, iteration: int) -> list[np.ndarray]:
        """Returns the right result for each rank."""
        count = len(self.devices)
        inputs = (self.input(rank, iteration) for rank in range(count))
        if self.collective == "all_gather":
            return [np.concatenate(list(inputs))] * count
        if self.collective == "broadcast":
            return [self.input(self.root, iteration)] * count
        if self.collective == "all_to_all":
            return list(np.hstack([x.reshape(count, -1) for x in inputs]))
        if self.collective == "sendrecv":
            sent = {target: self.input(source, iteration) for source, target in self.pairs}
            nothing = np.zeros(self.count, self.dtype)
            return [sent.get(rank, nothing) for rank in range(count)]
        whole = functools.reduce(OPS[self.op], inputs)
        if self.op == "avg":
            whole = (whole.astype(float) / count if self._is_float else whole // count).astype(
                self.dtype
            )
        return np.split(whole, count) if self.collective == "reduce_scatter" else [whole] * count

    def differs(self, got: np.ndarray, want: np.ndarray) -> np.ndarray:
        if self.op == "avg" and self._is_float:  # XLA may multiply by a rounded 1/n
            return ~np.isclose(got.astype(float), want.astype(float), 4 / self._exact, 0)
        return got != want


def _host_memory() -> int:
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])
