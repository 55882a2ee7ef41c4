"""The command's results as text. Every line that is not a row of figures starts with `#`."""

import math
from collections.abc import Iterator, Sequence

from maxjax.collectives._command.rows import Row, average_busbw, side_by_side, total_wrong
from maxjax.collectives._command.stragglers import Straggler, median_busbw, slow_transfers
from maxjax.collectives._command.trials import Trial
from maxjax.collectives._command.variables import Split
from maxjax.collectives._command.verdict import Limits, Table
from maxjax.collectives._forms import Form

_SWEEP_WIDTHS = (11, 12, 9, 7, 6, *(10, 9, 9, 7) * 2)
_HOST_WIDTHS = (5, 12, *(10, 9, 7) * 2)


def _cells(margin: str, widths: Sequence[int], *cells: object) -> str:
    pairs = zip(cells, widths, strict=True)
    return (margin + " ".join(f"{cell:>{width}}" for cell, width in pairs)).rstrip()


def _decimal(number: float, digits: int = 4) -> str:
    """Gives so many significant digits, or two decimals, and no exponent for a parser to miss."""
    return f"{number:.{max(digits - 1 - math.floor(math.log10(number or 10**digits)), 2)}f}"


def _wrong(row: Row) -> int | str:
    return "N/A" if row.wrong is None else row.wrong


def notes(trials: Sequence[Trial]) -> list[str]:
    """Says where the figures understate the links."""
    first = trials[0]
    applies = {
        first.operation.note: bool(first.operation.note),
        "prod runs as an all-gather and a broadcast, which send more than busbw counts.": any(
            trial.gathers_factors for trial in trials
        ),
        "the list form cannot donate, so in place it copies its result into the buffer.": (
            first.via == "list" and not first.is_transfer
        ),
        "on CPUs the groups of a process take turns, and the time is that of all of them.": (
            first.has_several_programs and not first.can_queue
        ),
    }
    return [*(note for note, is_so in applies.items() if is_so), *_forms(trials)]


def _forms(trials: Sequence[Trial]) -> Iterator[str]:
    """Says how each reduction runs, unless it is plain. That may depend on its size."""
    sizes: dict[tuple[str, str, Form], list[int]] = {}
    for trial in trials:
        if trial.form is not Form.DIRECT and not trial.gathers_factors:
            sizes.setdefault((trial.op, trial.dtype.name, trial.form), []).append(trial.size)
    for (op, dtype, form), own in sizes.items():
        yield f"{op} of {dtype}, from {min(own)} to {max(own)} bytes, is {form.value}."


def heading(trials: Sequence[Trial]) -> str:
    first = trials[0]
    lines = ["#", f"# {first.name}", *(f"# Note: {note}" for note in notes(trials))]
    if first.link:
        lines.append(f"# GB/s from each row's rank to each column's, at {first.size} bytes")
    elif first.is_copy:
        lines += [
            f"#{'to the device':>42}{'to the host':>28}",
            _cells("#", _HOST_WIDTHS, "rank", "size", *("time", "algbw", "#wrong") * 2),
            _cells("#", _HOST_WIDTHS, "", "(B)", *("(us)", "(GB/s)", "") * 2),
        ]
    else:
        units = "(us)", "(GB/s)", "(GB/s)", ""
        lines += [
            f"#{'out-of-place':>77}{'in-place':>37}",
            _cells("#", _SWEEP_WIDTHS, *first.columns(), *("time", "algbw", "busbw", "#wrong") * 2),
            _cells("#", _SWEEP_WIDTHS, "(B)", "(elements)", "", "", "", *units * 2),
        ]
    return "\n".join(lines)


def line(out_of_place: Row, in_place: Row, type_name: str) -> str:
    cells = list((out_of_place.trial.columns() | {"type": type_name}).values())
    for row in (out_of_place, in_place):
        cells += [f"{row.time_us:.2f}", _decimal(row.algbw), _decimal(row.busbw), _wrong(row)]
    return _cells(" ", _SWEEP_WIDTHS, *cells)


def faults(row: Row) -> list[str]:
    return [
        f"# WRONG: {row.trial}: {row.trial.place(fault.rank)} has {fault.wrong} wrong, the first "
        f"at index {fault.first_index}: got {fault.got}, expected {fault.expected}"
        for fault in row.faults or ()
    ]


def matrix(rows: Sequence[Row]) -> list[list[float | None]]:
    speeds, ranks = {row.trial.link: row.busbw for row in rows}, range(len(rows[0].trial.devices))
    return [[speeds.get((source, target)) for target in ranks] for source in ranks]


def _shortfall(row: Row, rows: Sequence[Row]) -> str:
    share = row.busbw / median_busbw(rows, row.trial.collective)
    return f"{row.busbw:.4g} GB/s, {share:.0%} of the median"


def _links(rows: Sequence[Row]) -> list[str]:
    by_source = matrix(rows)
    lines = ["#     " + "".join(f"{rank:>10}" for rank in range(len(by_source)))]
    for rank, speeds in enumerate(by_source):
        cells = ("-" if speed is None else f"{speed:.4g}" for speed in speeds)
        lines.append(f"{rank:>6}" + "".join(f"{cell:>10}" for cell in cells))
    lines.append(f"# Median link       : {median_busbw(rows, 'sendrecv'):.6g}")
    for row in slow_transfers(rows):
        source, target = map(row.trial.place, row.trial.pairs[0])
        lines.append(f"# SLOW LINK: {source} -> {target}: {_shortfall(row, rows)}")
    return lines


def _copies(rows: Sequence[Row]) -> list[str]:
    lines = []
    for there, back in side_by_side(rows):
        cells: list[object] = [there.trial.ranks[0], there.trial.size]
        for row in (there, back):
            cells += [f"{row.time_us:.2f}", _decimal(row.algbw), _wrong(row)]
        lines.append(_cells(" ", _HOST_WIDTHS, *cells))
    ways = {"to_device": "to the device", "to_host": "to the host"}
    lines += [f"# Median {way:<14}: {median_busbw(rows, kind):.6g}" for kind, way in ways.items()]
    for row in slow_transfers(rows):
        place, way = row.trial.place(row.trial.ranks[0]), ways[row.trial.collective]
        lines.append(f"# SLOW DEVICE: {place}, {way}: {_shortfall(row, rows)}")
    return lines


def _lag(slow: Straggler) -> str:
    return f"takes {slow.time_us:.1f} us, where the others take {slow.others_us:.1f} us"


def findings(table: Table, split: Split) -> list[str]:
    """Returns what can be printed only once a table is complete."""
    first = table.rows[0].trial
    if first.is_transfer:
        return _links(table.rows) if first.link else _copies(table.rows)
    lines = [f"# SLOW RANK: {first.place(x.ranks[0])} {_lag(x)}" for x in table.stragglers.ranks]
    for slow in table.stragglers.groups:
        ranks = ", ".join(map(str, slow.ranks))
        hosts = ", ".join(dict.fromkeys(map(first.host, slow.ranks)))
        number = split.group_of(slow.ranks[0])
        lines.append(f"# SLOW GROUP: group {number} (ranks {ranks} on {hosts}) {_lag(slow)}")
    return lines


def footers(tables: Sequence[Table], limits: Limits) -> str:
    rows = [row for table in tables for row in table.rows]
    wrong, average = total_wrong(rows), _decimal(average_busbw(rows), 6)
    if limits.min_bw is not None:
        is_low = any(limits.is_under_min_bw(table.rows) for table in tables)
        average += " FAILED" if is_low else " OK"
    lines = ["# The values were not checked."] if rows[0].wrong is None else []
    lines += [
        f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}",
        f"# Avg bus bandwidth    : {average}",
    ]
    return "\n".join(lines)


def spread(row: Row) -> dict[str, float]:
    least, most = min(row.times_us), max(row.times_us)
    share = (most - least) / row.time_us
    return {"passes": len(row.times_us), "min_us": least, "max_us": most, "spread": share}


def spreads(rows: Sequence[Row]) -> str:
    lines = ["#", f"# Time in us over {len(rows[0].times_us)} passes"]
    for row in rows:
        text = "# {}: min {min_us:.1f}, median {:.1f}, max {max_us:.1f}, spread {spread:.1%}"
        lines.append(text.format(row.trial, row.time_us, **spread(row)))
    return "\n".join(lines)
