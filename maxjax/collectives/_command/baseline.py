"""Reads the times of an earlier run from its `--json` file."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

from maxjax.collectives._command.trials import Trial
from maxjax.collectives._command.variables import Group
from maxjax.errors import ArgumentError


def _key(name: str, row: Mapping[str, object], in_place: bool) -> tuple[object, ...]:
    # Files of earlier releases have no redop and no root.
    op = row.get("redop", "sum") if "reduce" in name else None
    root = row.get("root", 0 if name == "broadcast" else -1)
    ends = map(row.get, ("source", "target", "rank", "direction"))
    return name, row["size"], row["type"], op, root, in_place, *ends


def read(path: Path, trials: Iterable[Trial], groups: Iterable[Group]) -> dict[Trial, float]:
    """Returns the time that the file has for each trial, where it has one."""
    try:
        saved, times = json.loads(path.read_text()), {}
        setup = saved["ranks"], saved["platform"]
        saved_groups = saved.get("groups", [list(range(saved["ranks"]))])
        for table in saved["results"]:
            for row in table["rows"]:
                times[_key(table["collective"], row, False)] = float(row["time_us"])
                if "in_place" in row:
                    times[_key(table["collective"], row, True)] = float(row["in_place"]["time_us"])
    except OSError as error:
        raise ArgumentError(f"--baseline {path} cannot be read: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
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
        element = trial.parts * trial.dtype.itemsize  # earlier releases rounded sizes only to this
        for size in (max(trial.requested // element, 1) * element, trial.size):
            key = _key(trial.name, trial.columns() | {"size": size}, trial.in_place)
            if key in times:
                found[trial] = times[key]
    if saved_groups != list(map(list, groups)):
        raise ArgumentError(
            f"--baseline {path} ran in other groups than this run.\nUse the same NCCL_TESTS_SPLIT."
        )
    if not found:
        raise ArgumentError(
            f"--baseline {path} has no row in common with this run.\n"
            "Use the same collective, sizes, dtype and reduction."
        )
    return found
