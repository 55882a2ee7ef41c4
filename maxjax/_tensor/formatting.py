"""A tensor's values as text: a row to a line, and the slices of a third axis side by side."""

from typing import Any

import numpy as np

from maxjax._kit.dtypes import is_inexact

_MOST_ELEMENTS = 1000
_EDGE = 3  # what is kept at each end of an elided axis


def format_values(values: np.ndarray, indent: int) -> str:
    """Returns text whose later lines line up when the first starts at column `indent`."""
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


def _lines(cells: Any, width: int) -> list[str]:
    if cells.ndim == 1:
        return [" ".join(cell.rjust(width) for cell in cells)]
    parts = [_lines(part, width) for part in cells]
    if cells.ndim == 3:
        return [" | ".join(row) for row in zip(*parts, strict=True)]
    gap = [""] if cells.ndim > 3 else []
    return [line for part in parts for line in (*gap, *part)][len(gap) :]
