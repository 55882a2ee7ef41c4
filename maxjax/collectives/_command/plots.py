"""The command's results as a plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from maxjax.collectives._command.report import matrix
from maxjax.collectives._command.rows import Row
from maxjax.collectives._command.stragglers import slow_transfers

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def write_plot(path: Path, rows: Sequence[Row]) -> None:
    from matplotlib.figure import Figure

    figure, first = Figure(layout="constrained"), rows[0].trial
    axes = figure.subplots()
    via = "" if first.is_copy else f", via {first.via}"
    axes.set_title(f"{len(first.devices)} × {first.devices[0].device_kind}{via}")
    {"pairs": _plot_links, "host": _plot_copies}.get(first.name, _plot_sizes)(axes, rows)
    figure.savefig(path)


def _plot_links(axes: "Axes", rows: Sequence[Row]) -> None:
    speeds = np.array(matrix(rows), float)
    axes.figure.colorbar(axes.imshow(speeds, vmin=0), label="bandwidth (GB/s)")
    axes.set(xlabel="to rank", ylabel="from rank")
    axes.locator_params(integer=True)
    for row in slow_transfers(rows):
        ((source, target),) = row.trial.pairs
        axes.text(target, source, "slow", color="white", ha="center", va="center")


def _plot_copies(axes: "Axes", rows: Sequence[Row]) -> None:
    for kind, shift in (("to_device", -0.2), ("to_host", 0.2)):
        bars = {x.trial.ranks[0] + shift: x.algbw for x in rows if x.trial.collective == kind}
        axes.bar(list(bars), list(bars.values()), 0.4, label=kind.replace("_", " the "))
    axes.set(xlabel="rank", ylabel="bandwidth (GB/s)")
    axes.locator_params("x", integer=True)
    axes.legend()


def _plot_sizes(axes: "Axes", rows: Sequence[Row]) -> None:
    curves: dict[str, list[tuple[int, float]]] = {}
    for row in rows:
        if not (trial := row.trial).in_place:
            op = "" if trial.op == "sum" else f", {trial.op}"
            root = f", root {trial.root}" if trial.root else ""
            points = curves.setdefault(f"{trial.name}, {trial.dtype}{op}{root}", [])
            points.append((trial.size, row.busbw))
    for label, points in curves.items():
        axes.plot(*zip(*points, strict=True), marker="o", label=label)
    axes.set_xscale("log", base=2)
    axes.set(xlabel="size (bytes)", ylabel="bus bandwidth (GB/s)", ylim=0)
    axes.grid(alpha=0.3)
    axes.legend()
