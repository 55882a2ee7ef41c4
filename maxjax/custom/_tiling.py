"""Cuts a call's arrays into the blocks that a kernel on refs sees."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.shapes import is_static, show
from maxjax.errors import ShapeError


class Tile(NamedTuple):
    """One array's share of a step of the grid."""

    shape: tuple[int, ...]
    grid_axes: tuple[int | None, ...]  # the grid axis that each axis follows, if any
    padded: tuple[int, ...]  # a whole number of tiles: a GPU would overrun a ragged last one

    def position(self, *step: Array) -> tuple[Array | int, ...]:
        return tuple(0 if axis is None else step[axis] for axis in self.grid_axes)

    def window(self, step: Sequence[Array]) -> tuple[object, ...]:
        """Returns the index of this step's tile in the padded array."""
        from jax.experimental import pallas as pl

        pairs = zip(self.grid_axes, self.shape, strict=True)
        return tuple(slice(None) if a is None else pl.ds(step[a] * size, size) for a, size in pairs)


def resized(x: Array, shape: tuple[int, ...]) -> Array:
    """Pads with zeros, or cuts, at the end of each axis. A scalar counts as of length one."""
    if x.ndim != len(shape):
        return x.reshape(shape)
    ends = [(0, new - old, 0) for old, new in zip(x.shape, shape, strict=True)]
    return x if x.shape == shape else lax.pad(x, jnp.zeros((), x.dtype), ends)


def plan_tiles(
    block: Sequence[int | None], shapes: Sequence[tuple[int, ...]], written: Sequence[int]
) -> tuple[tuple[int, ...], list[Tile]]:
    """Returns the grid and each array's tile.

    `block` covers the leading axes. An array with fewer axes takes the last of its sizes, and
    an axis of size 1 is shared by all steps, both as in broadcasting.
    """
    rank = max(map(len, shapes), default=0)
    places = [[max(len(block) - len(shape), 0) + i for i in range(len(shape))] for shape in shapes]
    steps: dict[int, tuple[int, int]] = {}  # a block axis's tile size and length
    for axis, step in enumerate(block):
        sizes = [s[p.index(axis)] for s, p in zip(shapes, places, strict=True) if axis in p]
        if step is None or not sizes:
            continue
        length = next((size for size in sizes if size != 1), 1)
        if any(size not in (1, length) for size in sizes):
            raise ShapeError(
                f"block {tuple(block)} tiles operands and outputs alike, but on its axis {axis} "
                f"their sizes are {show(sizes)}.\nPut None in block for an axis to be seen whole."
            )
        if rank != len(block) and is_static(length):  # each padded row costs all the other axes
            step = min(step, 1 << max(length - 1, 0).bit_length())  # the next power of two
        steps[axis] = step, length
    counts = {axis: 1 if n == 0 else (n + step - 1) // step for axis, (step, n) in steps.items()}

    tiles = []
    for position, (shape, axes) in enumerate(zip(shapes, places, strict=True)):
        parts: list[tuple[Any, ...]] = []  # for each axis, the fields of a Tile
        for size, axis in zip(shape, axes, strict=True):
            if axis in steps and size == steps[axis][1]:
                step = steps[axis][0]
                parts.append((step, list(steps).index(axis), counts[axis] * step))
                continue
            if position in written and counts.get(axis, 1) != 1:
                raise ShapeError(
                    f"every block along axis {axis} would write to the same part of the result "
                    f"of shape {show(shape)}.\nTo reduce over an axis, put None there in block."
                )
            whole = 1 if size == 0 else size  # Pallas takes no empty array
            parts.append((whole, None, whole))
        tiles.append(Tile(*(tuple(part[i] for part in parts) for i in range(3))))
    return tuple(counts.values()), tiles
