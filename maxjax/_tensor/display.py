"""Tensors as text, and the panels in which notebooks show a tensor, a module or a graph."""

import html

import numpy as np

from maxjax._dispatch.handles import Handle, device_of, shape_of
from maxjax._kit.dtypes import is_inexact
from maxjax._kit.shapes import show

_MOST_ELEMENTS = 1000
_EDGE = 3  # what is kept at each end of an elided axis
_SCROLLS = 'style="max-height: 30em; overflow: auto; white-space: pre; margin: 0.3em 0"'


def panel(kind: str, summary: str, text: str) -> str:
    """Returns HTML: a caption over a text that scrolls."""
    return (
        f"<div><b>{html.escape(kind)}</b> {html.escape(summary)}"
        f"<pre {_SCROLLS}>{html.escape(text)}</pre></div>"
    )


def tensor_summary(tensor: Handle) -> str:
    """Reads no values, so a lazy tensor stays lazy."""
    return f"{tensor.dtype.name}{show(shape_of(tensor))} on {device_of(tensor)}"


def format_values(values: np.ndarray, indent: int) -> str:
    """Returns a row to a line, with the slices of a third axis side by side.

    Later lines line up with the first when that starts at column `indent`.
    """
    spec = ".4g" if is_inexact(values.dtype) else ""
    if values.ndim == 0:
        return format(values.item(), spec)
    if values.size == 0:
        return "[]"
    elided = [values.size > _MOST_ELEMENTS and size > 2 * _EDGE for size in values.shape]
    for axis in np.flatnonzero(elided):
        values = values.take(np.r_[: _EDGE + 1, -_EDGE:0], axis)
    cells = np.array([format(v, spec) for v in values.ravel().tolist()], object)
    cells = cells.reshape(values.shape)
    for axis in np.flatnonzero(elided):
        np.moveaxis(cells, axis, 0)[_EDGE] = "..."
    lines = _lines(cells, max(map(len, cells.flat)))
    margin = " " * (indent + 1)
    return "[" + "\n".join([lines[0], *(line and margin + line for line in lines[1:])]) + "]"


def _lines(cells: np.ndarray, width: int) -> list[str]:
    if cells.ndim == 1:
        return [" ".join(cell.rjust(width) for cell in cells)]
    parts = [_lines(part, width) for part in cells]
    if cells.ndim == 3:
        return [" | ".join(row) for row in zip(*parts, strict=True)]
    gap = [""] if cells.ndim > 3 else []
    return [line for part in parts for line in (*gap, *part)][len(gap) :]
