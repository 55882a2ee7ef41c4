"""Comparisons as a Markdown table, as JSON and as a chart."""

import json
import os
import platform
import re
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

import jax

from benchmarks.harness import Comparison

Results = Mapping[str, Sequence[Comparison]]

_SCALES = {
    "s": {"s": 1, "ms": 1e-3, "µs": 1e-6},
    "tokens": {"tokens": 1},
    "B": {"GB": 1e9, "MB": 1e6, "kB": 1e3, "B": 1},
}


def machine() -> dict[str, str]:
    """Describes the hardware and the software that the figures belong to."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    packages = {package.name: package.version for package in metadata.distributions()}
    return {
        "cpu": f"{model[1] if model else platform.processor()}, {os.cpu_count()} cores",
        "device": jax.devices()[0].device_kind,
        "python": platform.python_version(),
        **{name: packages[name] for name in ("jax", "torch", "onnxruntime") if name in packages},
    }


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.{3 if value >= 1 else 2}g}"


def _quantity(value: float, unit: str) -> str:
    scales = _SCALES[unit]
    name = next((name for name in scales if value >= scales[name]), list(scales)[-1])
    return f"{_figure(value / scales[name])} {name}"


def _ratio_cell(row: Comparison, peer: str) -> str:
    median, low, high = map(_figure, row.ratio(peer))
    return f"{median} ({low}–{high})"


def table(rows: Sequence[Comparison]) -> str:
    """Has a column for each peer if all rows have the same ones, and else a line for each."""
    if all(row.peers == rows[0].peers for row in rows):
        lines = [["work", "maxjax", *(f"÷ {peer}" for peer in rows[0].peers)]]
        for row in rows:
            cells = [_ratio_cell(row, peer) for peer in row.peers]
            lines.append([row.name, _quantity(row.cost, row.unit), *cells])
    else:
        lines = [["work", "maxjax", "peer", "÷ peer"]]
        for row in rows:
            subject = [row.name, _quantity(row.cost, row.unit)]
            for peer in row.peers:
                lines.append([*subject, peer, _ratio_cell(row, peer)])
                subject = ["", ""]
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def as_json(results: Results) -> str:
    parts = {
        part: [
            {**vars(row), "ratios": {peer: row.ratio(peer)._asdict() for peer in row.peers}}
            for row in rows
        ]
        for part, rows in results.items()
    }
    return json.dumps({"machine": machine(), "parts": parts}, indent=1)


def draw_chart(rows: Sequence[Comparison], path: Path) -> None:
    """Draws each ratio as a dot on a logarithmic axis, with a line for its range."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.4 + 0.21 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for peer in dict.fromkeys(peer for row in rows for peer in row.peers):
        places = [place for place, row in enumerate(rows) if peer in row.peers]
        medians, lows, highs = zip(*(rows[place].ratio(peer) for place in places), strict=True)
        (dots,) = axes.plot(medians, places, "o", markersize=5, label=f"÷ {peer}")
        axes.hlines(places, lows, highs, color=dots.get_color(), linewidth=1)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", ylim=(len(rows), -1))
    axes.set_xlabel("maxjax's cost over its peer's: left of 1, maxjax wins")
    axes.set_yticks(range(len(rows)), [row.name for row in rows], fontsize=8)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(path, dpi=100)
