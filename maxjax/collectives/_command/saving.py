"""The command's results as JSON."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from maxjax.collectives._command import report
from maxjax.collectives._command.rows import Row, average_busbw, side_by_side, total_wrong
from maxjax.collectives._command.stragglers import by_process, slow_transfers
from maxjax.collectives._command.variables import Group, Split
from maxjax.collectives._command.verdict import Table
from maxjax.errors import ArgumentError

Record = dict[str, object]


def check_writable(flag: str, path: Path) -> None:
    """Leaves the file as it is, or absent."""
    try:
        is_new = not (path.exists() or path.is_symlink())
        path.open("a").close()
    except OSError as error:
        raise ArgumentError(
            f"{flag} {path} cannot be written: {error.strerror}.\n"
            "It must be a writable file in a folder that exists."
        ) from None
    if is_new:
        path.unlink()


def _figures(row: Row) -> Record:
    return {
        "time_us": row.time_us,
        "algbw": row.algbw,
        "busbw": row.busbw,
        "wrong": row.wrong,
        **row.iterations.tails(row.trial.ranks),
        **report.spread(row),
        "faults": [fault._asdict() for fault in row.faults or ()],
    }


def _figures_of(row: Row, ranks: Group) -> Record:
    time_us = float(row.rank_us[list(ranks)].mean())
    algbw = row.trial.size / time_us / 1e3
    speeds = {"time_us": time_us, "algbw": algbw, "busbw": algbw * row.trial.bus_factor}
    return {**speeds, **row.iterations.tails(ranks)}


def _sweep_figures(row: Row, split: Split) -> Record:
    processes = [
        {"process": process, "host": row.trial.host(ranks[0]), **_figures_of(row, ranks)}
        for process, ranks in by_process(row, row.trial.ranks).items()
    ]
    groups = [
        {"group": split.group_of(ranks[0]), **_figures_of(row, ranks)} for ranks in row.trial.groups
    ]
    return _figures(row) | {"processes": processes, "groups": groups}


def _sweep(table: Table, split: Split) -> Record:
    rows = [
        {
            **row.trial.columns(),
            **_sweep_figures(row, split),
            "in_place": _sweep_figures(in_place, split),
        }
        for row, in_place in side_by_side(table.rows)
    ]
    return {
        "rows": rows,
        "slow_ranks": [slow.ranks[0] for slow in table.stragglers.ranks],
        "slow_groups": [split.group_of(slow.ranks[0]) for slow in table.stragglers.groups],
    }


def _transfers(rows: Sequence[Row]) -> Record:
    saved: Record = {"rows": [{**row.trial.columns(), **_figures(row)} for row in rows]}
    slow = [row.trial for row in slow_transfers(rows)]
    if rows[0].trial.link:
        return saved | {"matrix": report.matrix(rows), "slow_links": [x.link for x in slow]}
    return saved | {"slow_devices": sorted({trial.ranks[0] for trial in slow})}


def _table(table: Table, split: Split) -> Record:
    rows = table.rows
    return {
        "collective": table.name,
        "avg_busbw": average_busbw(rows),
        "wrong": total_wrong(rows),
        "notes": report.notes([row.trial for row in rows]),
        **(_transfers(rows) if rows[0].trial.is_transfer else _sweep(table, split)),
    }


def write_json(
    path: Path, setup: Mapping[str, object], tables: Sequence[Table], split: Split
) -> None:
    failures = [failure for table in tables for failure in table.failures]
    results = [_table(table, split) for table in tables]
    saved = {**setup, "passed": not failures, "failures": failures, "results": results}
    path.write_text(json.dumps(saved, indent=2) + "\n")
