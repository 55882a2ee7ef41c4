"""What the command holds against a run: wrong elements, low bandwidth, and an earlier run."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from maxjax.collectives._command.rows import Row, average_busbw, total_wrong
from maxjax.collectives._command.stragglers import Stragglers
from maxjax.collectives._command.trials import Trial
from maxjax.collectives._command.variables import MIN_BW

_MIN_BW_SHARE = 0.9


class Limits(NamedTuple):
    min_busbw: float
    min_bw: float | None  # nccl-tests' variable
    baseline: Mapping[Trial, float]
    tolerance: float

    def is_under_min_bw(self, rows: Sequence[Row]) -> bool:
        return average_busbw(rows) < _MIN_BW_SHARE * (self.min_bw or 0)


class Table(NamedTuple):
    """The results of one collective, of `pairs` or of `host`."""

    rows: Sequence[Row]
    stragglers: Stragglers
    failures: Sequence[str]

    @property
    def name(self) -> str:
        return self.rows[0].trial.name


def failures(rows: Sequence[Row], limits: Limits) -> list[str]:
    first, found = rows[0].trial, []
    if wrong := total_wrong(rows):
        ranks = sorted({fault.rank for row in rows for fault in row.faults or ()})
        places = ", ".join(map(first.place, ranks))
        found.append(f"{first.name} got {wrong} of its elements wrong, on {places}.")
    if limits.is_under_min_bw(rows):
        found.append(
            f"{first.name} averaged {average_busbw(rows):.4g} GB/s of bus bandwidth, under "
            f"{_MIN_BW_SHARE} of {MIN_BW}={limits.min_bw:g}."
        )
    judged = {str(row.trial): [row] for row in rows} if first.is_transfer else {first.name: rows}
    found += [
        f"{what} averaged {average_busbw(some):.4g} GB/s of bus bandwidth, under the minimum of "
        f"{limits.min_busbw:g}."
        for what, some in judged.items()
        if average_busbw(some) < limits.min_busbw
    ]
    for row in rows:
        before = limits.baseline.get(row.trial, math.inf)
        if row.time_us > before * (1 + limits.tolerance):
            found.append(
                f"{row.trial} took {row.time_us:.1f} us, {row.time_us / before - 1:.0%} slower "
                f"than the baseline's {before:.1f} us."
            )
    return found
