"""The command's results as text, as JSON and as a plot."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from maxjax.collectives._command.measuring import Row
from maxjax.collectives._command.trials import Trial
from maxjax.collectives._command.verdict import (
    Results,
    average_busbw,
    median_busbw,
    slow_links,
    total_wrong,
)
from maxjax.errors import ArgumentError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WIDTHS = (12, 12, 9, 6, 5, 12, 10, 10, 8)
_NOTES = {
    "broadcast": "broadcast runs as an all-reduce, so each link carries 2(n-1)/n times the "
    "bytes that busbw counts.",
    "prod": "prod runs as an all-gather and a broadcast, which send more than busbw counts.",
}


def _line(margin: str, *cells: object) -> str:
    pairs = zip(cells, _WIDTHS, strict=False)
    return margin + " ".join(f"{cell:>{width}}" for cell, width in pairs)


def notes(trials: Sequence[Trial]) -> list[str]:
    """Says where the bus bandwidth understates the links."""
    words = {word for trial in trials for word in (trial.collective, trial.op)}
    return [note for word, note in _NOTES.items() if word in words]


def heading(trials: Sequence[Trial]) -> str:
    first = trials[0]
    lines = ["#", f"# {first.name}", *(f"# Note: {note}" for note in notes(trials))]
    if first.link:
        lines.append(f"# GB/s from each row's rank to each column's, at {first.size} bytes")
    else:
        lines.append(_line("#", *first.columns(), "time", "algbw", "busbw", "#wrong"))
        lines.append(_line("#", "(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)"))
    return "\n".join(lines)


def line(row: Row) -> str:
    figures = f"{row.time_us:.1f}", f"{row.algbw:.4g}", f"{row.busbw:.4g}"
    wrong = "N/A" if row.wrong is None else row.wrong
    return _line(" ", *row.trial.columns().values(), *figures, wrong)


def faults(row: Row) -> list[str]:
    return [
        f"# WRONG: {row.trial}: rank {fault.rank} ({row.trial.place(fault.rank)}) has "
        f"{fault.wrong} wrong, the first at index {fault.first_index}: got {fault.got}, "
        f"expected {fault.expected}"
        for fault in row.faults or ()
    ]


def _matrix(rows: Sequence[Row]) -> list[list[float | None]]:
    speeds, ranks = {row.trial.link: row.busbw for row in rows}, range(len(rows[0].trial.devices))
    return [[speeds.get((source, target)) for target in ranks] for source in ranks]


def _links(rows: Sequence[Row]) -> list[str]:
    matrix, median = _matrix(rows), median_busbw(rows)
    lines = ["#     " + "".join(f"{rank:>10}" for rank in range(len(matrix)))]
    for rank, speeds in enumerate(matrix):
        cells = ("-" if speed is None else f"{speed:.4g}" for speed in speeds)
        lines.append(f"{rank:>6}" + "".join(f"{cell:>10}" for cell in cells))
    lines.append(f"# Median link       : {median:.6g}")
    for row in slow_links(rows):
        ((source, target),) = row.trial.pairs
        lines.append(
            f"# SLOW LINK: rank {source} ({row.trial.place(source)}) -> rank {target} "
            f"({row.trial.place(target)}): {row.busbw:.4g} GB/s, {row.busbw / median:.0%} of the "
            "median"
        )
    return lines


def footing(rows: Sequence[Row]) -> str:
    wrong = total_wrong(rows)
    verdict = "not checked" if rows[0].wrong is None else f"{wrong} {'FAILED' if wrong else 'OK'}"
    lines = _links(rows) if rows[0].trial.link else []
    lines += [
        f"# Wrong elements    : {verdict}",
        f"# Avg bus bandwidth : {average_busbw(rows):.6g}",
    ]
    return "\n".join(lines)


def _spread(row: Row) -> dict[str, float]:
    least, most = min(row.times_us), max(row.times_us)
    spread = (most - least) / row.time_us
    return {"passes": len(row.times_us), "min_us": least, "max_us": most, "spread": spread}


def spreads(results: Results) -> str:
    rows = [row for table in results.values() for row in table]
    lines = ["#", f"# Time in us over {len(rows[0].times_us)} passes"]
    for row in rows:
        text = "# {}: min {min_us:.1f}, median {:.1f}, max {max_us:.1f}, spread {spread:.1%}"
        lines.append(text.format(row.trial, row.time_us, **_spread(row)))
    return "\n".join(lines)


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


def _saved_row(row: Row) -> dict[str, object]:
    figures = {"time_us": row.time_us, "algbw": row.algbw, "busbw": row.busbw, "wrong": row.wrong}
    by_rank = [fault._asdict() for fault in row.faults or ()]
    return {**row.trial.columns(), **figures, **_spread(row), "faults": by_rank}


def _saved_table(name: str, rows: Sequence[Row]) -> dict[str, object]:
    table = {
        "collective": name,
        "avg_busbw": average_busbw(rows),
        "wrong": total_wrong(rows),
        "notes": notes([row.trial for row in rows]),
        "rows": list(map(_saved_row, rows)),
    }
    if name == "pairs":
        table |= {"matrix": _matrix(rows), "slow_links": [r.trial.link for r in slow_links(rows)]}
    return table


def write_json(
    path: Path, setup: Mapping[str, object], results: Results, failures: list[str]
) -> None:
    tables = [_saved_table(name, rows) for name, rows in results.items()]
    saved = {**setup, "passed": not failures, "failures": failures, "results": tables}
    path.write_text(json.dumps(saved, indent=2) + "\n")


def write_plot(path: Path, title: str, results: Results) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.set_title(title)
    if "pairs" in results:
        _plot_links(axes, results["pairs"])
    else:
        _plot_sizes(axes, results)
    figure.savefig(path)


def _plot_links(axes: "Axes", rows: Sequence[Row]) -> None:
    matrix = np.array(_matrix(rows), float)
    axes.figure.colorbar(axes.imshow(matrix, vmin=0), label="bandwidth (GB/s)")
    axes.set(xlabel="to rank", ylabel="from rank")
    axes.locator_params(integer=True)
    for row in slow_links(rows):
        ((source, target),) = row.trial.pairs
        axes.text(target, source, "slow", color="white", ha="center", va="center")


def _plot_sizes(axes: "Axes", results: Results) -> None:
    curves: dict[str, list[tuple[int, float]]] = {}
    for name, rows in results.items():
        for row in rows:
            op = "" if row.trial.op == "sum" else f", {row.trial.op}"
            points = curves.setdefault(f"{name}, {row.trial.dtype}{op}", [])
            points.append((row.trial.size, row.busbw))
    for label, points in curves.items():
        axes.plot(*zip(*points, strict=True), marker="o", label=label)
    axes.set_xscale("log", base=2)
    axes.set(xlabel="size (bytes)", ylabel="bus bandwidth (GB/s)", ylim=0)
    axes.grid(alpha=0.3)
    axes.legend()
