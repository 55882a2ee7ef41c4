"""What the command holds against a run: wrong elements, slow links, and an earlier run."""

import json
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from maxjax.collectives._command.measuring import Row
from maxjax.collectives._command.trials import Trial
from maxjax.errors import ArgumentError

Results = Mapping[str, Sequence[Row]]

_SLOW = 0.5  # of the median link


def average_busbw(rows: Sequence[Row]) -> float:
    return statistics.fmean(row.busbw for row in rows)


def median_busbw(rows: Sequence[Row]) -> float:
    return statistics.median(row.busbw for row in rows)


def total_wrong(rows: Sequence[Row]) -> int:
    return sum(row.wrong or 0 for row in rows)


def slow_links(rows: Sequence[Row]) -> list[Row]:
    least = _SLOW * median_busbw(rows)
    return [row for row in rows if row.trial.link and row.busbw < least]


def read_baseline(path: Path, trials: Iterable[Trial]) -> dict[Trial, float]:
    """Returns the time that an earlier `--json` has for each trial, where it has one."""
    try:
        saved = json.loads(path.read_text())
        setup = saved["ranks"], saved["platform"]
        times = {
            _key(table["collective"], row): float(row["time_us"])
            for table in saved["results"]
            for row in table["rows"]
        }
    except OSError as error:
        raise ArgumentError(f"--baseline {path} cannot be read: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise ArgumentError(f"--baseline {path} is not a file that --json wrote.") from None
    if not all(0 < time < math.inf for time in times.values()):
        raise ArgumentError(f"--baseline {path} has a time that is not a positive number.")
    found = {}
    for trial in trials:
        if setup != (ours := (len(trial.devices), trial.devices[0].platform)):
            raise ArgumentError(
                f"--baseline {path} ran on {setup[0]} {setup[1]} ranks, and this run has "
                f"{ours[0]} {ours[1]} ranks."
            )
        if time := times.get(_key(trial.name, trial.columns())):
            found[trial] = time
    if not found:
        raise ArgumentError(
            f"--baseline {path} has no row in common with this run.\n"
            "Use the same collective, sizes, dtype and reduction."
        )
    return found


def _key(name: str, row: Mapping[str, object]) -> tuple[object, ...]:
    # Files of earlier releases have no redop and no root.
    op, root = row.get("redop", "sum") if "reduce" in name else None, row.get("root", 0)
    root = root if name == "broadcast" else None
    return name, row["size"], row["type"], op, root, row.get("source"), row.get("target")


def failures(
    results: Results, min_busbw: float, baseline: Mapping[Trial, float], tolerance: float
) -> list[str]:
    found = []
    for name, rows in results.items():
        if wrong := total_wrong(rows):
            ranks = sorted({fault.rank for row in rows for fault in row.faults or ()})
            places = ", ".join(f"rank {rank} ({rows[0].trial.place(rank)})" for rank in ranks)
            found.append(f"{name} got {wrong} of its elements wrong, on {places}.")
        if name == "pairs":
            speeds = {str(row.trial): row.busbw for row in rows}
        else:
            speeds = {name: average_busbw(rows)}
        found += [
            f"{what} averaged {busbw:.4g} GB/s of bus bandwidth, under the minimum of "
            f"{min_busbw:g}."
            for what, busbw in speeds.items()
            if busbw < min_busbw
        ]
        found += [
            f"{row.trial} took {row.time_us:.1f} us, {row.time_us / before - 1:.0%} slower than "
            f"the baseline's {before:.1f} us."
            for row in rows
            if row.time_us > (before := baseline.get(row.trial, math.inf)) * (1 + tolerance)
        ]
    return found
