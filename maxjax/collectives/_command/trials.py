"""One operation at one size: who takes part, and how its bytes are counted."""

from dataclasses import dataclass, replace

import jax
import numpy as np

from maxjax.collectives._command.job import processes
from maxjax.collectives._command.operations import COPIES, OPERATIONS, Operation
from maxjax.collectives._command.variables import Group
from maxjax.collectives._forms import Form, form_of
from maxjax.collectives._launch import Devices

_ALIGNMENT = 16  # bytes, of each rank's part


@dataclass(frozen=True)
class Trial:
    """An operation at about `requested` bytes, which all of `groups` run at once.

    A *rank* indexes `devices`, which are those of all processes. A *position* indexes a group.
    """

    collective: str
    via: str
    devices: Devices
    groups: tuple[Group, ...]
    dtype: np.dtype
    requested: int
    op: str = "sum"
    root: int = 0  # a position
    in_place: bool = False
    link: tuple[int, int] | None = None  # the one source and target of a sendrecv

    def __str__(self) -> str:
        if self.link:
            return "link {} -> {}".format(*self.link)
        if self.is_copy:
            ends = "host", f"rank {self.ranks[0]}"
            return "copy {} -> {}".format(*(ends if self.collective == "to_device" else ends[::-1]))
        op = f" ({self.op})" if self.operation.reduces else ""
        root = f" with root {self.root}" if self.operation.has_root else ""
        placement = " in place" if self.in_place else ""
        return f"{self.collective}{op} of {self.size} bytes of {self.dtype}{root}{placement}"

    @property
    def operation(self) -> Operation:
        return OPERATIONS[self.collective]

    @property
    def is_copy(self) -> bool:
        return self.collective in COPIES

    @property
    def is_transfer(self) -> bool:
        """Whether it times one link or one copy, while the other ranks wait."""
        return bool(self.link) or self.is_copy

    @property
    def has_several_programs(self) -> bool:
        """Only `shard_map` can divide one program's devices into groups."""
        return len(self.groups) > 1 and self.via != "shard_map"

    @property
    def can_queue(self) -> bool:
        # Queued CPU collectives deadlock before JAX 0.12, and each queued copy takes memory.
        return self.devices[0].platform != "cpu" and not self.is_copy

    @property
    def name(self) -> str:
        return "pairs" if self.link else "host" if self.is_copy else self.collective

    @property
    def ranks(self) -> list[int]:
        return sorted(rank for group in self.groups for rank in group)

    @property
    def group_size(self) -> int:
        return len(self.groups[0])

    def local(self, group: Group) -> list[int]:
        """Returns the ranks of a group that this process drives."""
        process = jax.process_index()
        return [rank for rank in group if self.devices[rank].process_index == process]

    @property
    def local_ranks(self) -> list[int]:
        """This process's ranks, group by group."""
        return [rank for group in self.groups for rank in self.local(group)]

    def host(self, rank: int) -> str:
        return processes()[self.devices[rank].process_index].host

    def place(self, rank: int) -> str:
        device = self.devices[rank]
        return f"rank {rank} (process {device.process_index}, {device} on {self.host(rank)})"

    def alone(self, rank: int) -> "Trial":
        """Returns the same work for a rank that has no other to wait for."""
        spans_job = self.via == "list" and jax.process_count() > 1
        via = "shard_map" if spans_job else self.via
        return replace(self, via=via, groups=((rank,),), root=0)

    def columns(self) -> dict[str, int | str]:
        """Returns what tells this trial's row from the others."""
        columns: dict[str, int | str] = {
            "size": self.size,
            "count": self.count,
            "type": self.dtype.name,
            "redop": self.op if self.operation.reduces else "none",
            "root": self.root if self.operation.has_root else -1,
        }
        if self.is_copy:
            return columns | {"rank": self.ranks[0], "direction": self.collective}
        return columns | dict(zip(("source", "target"), self.link or (), strict=False))

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The positions that send to each other in a sendrecv."""
        count = self.group_size
        return [self.link] if self.link else [(i, (i + 1) % count) for i in range(count)]

    @property
    def reduces_its_own_part(self) -> bool:
        """XLA's reduce-scatter only sums. An all-to-all sends as much, and brings every term."""
        return self.operation.gives_part and self.op != "sum"

    @property
    def gathers_factors(self) -> bool:
        return self.op == "prod" and not self.reduces_its_own_part

    @property
    def form(self) -> Form:
        if not self.operation.reduces:
            return Form.DIRECT
        if self.reduces_its_own_part:
            return Form.SCATTERED
        reduction = f"allreduce_{'mean' if self.op == 'avg' else self.op}"
        name = self.collective if self.collective == "reduce_scatter" else reduction
        return form_of(name, self.dtype, self.count * self.parts, self.group_size)

    @property
    def bus_factor(self) -> float:
        """The share of the bytes that has to cross the busiest rank's link."""
        others = 1 - 1 / self.group_size
        if self.collective == "all_reduce":
            return 2 * others
        return others if self.operation.is_in_parts else 1.0

    @property
    def parts(self) -> int:
        return self.group_size if self.operation.is_in_parts else 1

    @property
    def count(self) -> int:
        """The elements in one part, which is never empty."""
        unit = _ALIGNMENT // self.dtype.itemsize if self.operation.is_in_parts else 1
        return max(self.requested // (self.parts * self.dtype.itemsize * unit), 1) * unit

    @property
    def size(self) -> int:
        """The bytes in the larger of a rank's input and output."""
        return self.count * self.parts * self.dtype.itemsize
