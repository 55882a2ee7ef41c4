"""Reads a sweep as a script for nccl-tests would: by its columns and footers alone."""

import re
from typing import NamedTuple

_RANK = r"^#  Rank +(\d+) Group +(\d+) Pid +(\d+) on +(\S+) device +(\d+) \["
_HALF = r"(\d+\.\d+ ){3}(\d+|N/A)"
_ROW = rf"\d+ \d+ \w+ \w+ -?\d+ {_HALF} {_HALF}"


class Rank(NamedTuple):
    rank: int
    group: int
    pid: int
    host: str
    device: int


class Output(NamedTuple):
    ranks: list[Rank]
    rows: list[list[str]]
    out_of_bounds: str
    bandwidth: float
    bandwidth_verdict: str


def parse(text):
    lines = text.splitlines()
    rows = [line.split() for line in lines if not line.startswith("#")]
    assert all(re.fullmatch(_ROW, " ".join(row)) for row in rows), text
    ranks = [
        Rank(int(rank), int(group), int(pid), host, int(device))
        for rank, group, pid, host, device in re.findall(_RANK, text, re.MULTILINE)
    ]
    bounds = re.fullmatch(r"# Out of bounds values : (\d+ \w+)", lines[-2])
    average = re.fullmatch(r"# Avg bus bandwidth    : (\d+\.\d+) ?(\w*)", lines[-1])
    assert bounds and average, text
    return Output(ranks, rows, bounds[1], float(average[1]), average[2])
