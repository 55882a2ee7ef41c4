"""The operations of nccl-tests, and how each one counts its bytes."""

from typing import NamedTuple

import numpy as np

REDUCTIONS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "avg": np.add,
}


class Operation(NamedTuple):
    """A *part* is one rank's share of a buffer that is divided among the ranks."""

    reduces: bool = False
    has_root: bool = False
    takes_part: bool = False  # its input is one part
    gives_part: bool = False  # its result is one part
    swaps_parts: bool = False
    only_root_receives: bool = False
    note: str = ""  # where XLA sends more than busbw counts

    @property
    def is_in_parts(self) -> bool:
        return self.takes_part or self.gives_part or self.swaps_parts


COLLECTIVES = {
    "all_reduce": Operation(reduces=True),
    "all_gather": Operation(takes_part=True),
    "reduce_scatter": Operation(reduces=True, gives_part=True),
    "broadcast": Operation(
        has_root=True,
        note="broadcast runs as an all-reduce, so each link carries 2(n-1)/n times the bytes "
        "that busbw counts.",
    ),
    "all_to_all": Operation(swaps_parts=True),
    "sendrecv": Operation(),
    "reduce": Operation(
        reduces=True,
        has_root=True,
        only_root_receives=True,
        note="reduce runs as an all-reduce, so each link carries 2(n-1)/n times the bytes that "
        "busbw counts.",
    ),
    "gather": Operation(
        has_root=True,
        takes_part=True,
        only_root_receives=True,
        note="gather runs as an all-gather, so XLA sends more than busbw counts: every rank "
        "receives as much as the root.",
    ),
    "scatter": Operation(
        has_root=True,
        gives_part=True,
        note="scatter runs as an all-to-all, so XLA sends more than busbw counts: every rank "
        "sends as much as the root.",
    ),
}
COPIES = {"to_device": Operation(), "to_host": Operation()}
OPERATIONS = COLLECTIVES | COPIES
