"""The command's results as text, as JSON and as a plot."""

import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from maxjax.collectives._trials import Row

Results = Mapping[str, Sequence[Row]]

_WIDTHS = (12, 12, 9, 12, 10, 10, 8)


def _line(margin: str, *cells: object) -> str:
    pairs = zip(cells, _WIDTHS, strict=False)
    return margin + " ".join(f"{cell:>{width}}" for cell, width in pairs)


def heading(collective: str) -> str:
    names = _line("#", "size", "count", "type", "time", "algbw", "busbw", "#wrong")
    units = _line("#", "(B)", "(elements)", "", "(us)", "(GB/s)", "(GB/s)")
    return f"#\n# {collective}\n{names}\n{units}"


def line(row: Row) -> str:
    figures = f"{row.time_us:.1f}", f"{row.algbw:.4g}", f"{row.busbw:.4g}"
    wrong = "N/A" if row.wrong is None else row.wrong
    return _line(" ", row.size, row.elements, row.type, *figures, wrong)


def average_busbw(rows: Sequence[Row]) -> float:
    return statistics.fmean(row.busbw for row in rows)


def total_wrong(rows: Sequence[Row]) -> int:
    return sum(row.wrong or 0 for row in rows)


def footing(rows: Sequence[Row]) -> str:
    wrong = total_wrong(rows)
    verdict = "not checked" if rows[0].wrong is None else f"{wrong} {'FAILED' if wrong else 'OK'}"
    return f"# Wrong elements    : {verdict}\n# Avg bus bandwidth : {average_busbw(rows):.6g}"


def write_json(path: Path, setup: Mapping[str, object], results: Results, passed: bool) -> None:
    keys = ("size", "count", "type", "time_us", "algbw", "busbw", "wrong")
    tables = [
        {
            "collective": collective,
            "avg_busbw": average_busbw(rows),
            "wrong": total_wrong(rows),
            "rows": [dict(zip(keys, row, strict=True)) for row in rows],
        }
        for collective, rows in results.items()
    ]
    path.write_text(json.dumps({**setup, "passed": passed, "results": tables}, indent=2) + "\n")


def write_plot(path: Path, title: str, results: Results) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for collective, rows in results.items():
        for dtype in dict.fromkeys(row.type for row in rows):
            points = [(row.size, row.busbw) for row in rows if row.type == dtype]
            axes.plot(*zip(*points, strict=True), marker="o", label=f"{collective}, {dtype}")
    axes.set_xscale("log", base=2)
    axes.set(title=title, xlabel="size (bytes)", ylabel="bus bandwidth (GB/s)", ylim=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)
