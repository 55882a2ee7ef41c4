"""Cuts a call's arrays into the blocks that a kernel on refs sees."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.shapes import is_static, show
from maxjax.errors import ShapeError


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


class Tile(NamedTuple):
    """One array's share of a step of the grid."""

    shape: tuple[Any, ...]
    grid_axes: tuple[int | None, ...]  # the grid axis that each axis follows, if any
    padded: tuple[Any, ...]  # the array's shape once it is a whole number of tiles

    def position(self, *step: Any) -> tuple[Any, ...]:
        return tuple(0 if axis is None else step[axis] for axis in self.grid_axes)

    def window(self, step: Sequence[Any]) -> tuple[Any, ...]:
        """Returns the index of this step's tile in the padded array."""
        from jax.experimental import pallas as pl

        pairs = zip(self.grid_axes, self.shape, strict=True)
        return tuple(slice(None) if a is None else pl.ds(step[a] * size, size) for a, size in pairs)

    def pad(self, x: Array) -> Array:
        # A GPU would read and write past the end of a ragged last block.
        widths = [(0, full - size, 0) for full, size in zip(self.padded, x.shape, strict=True)]
        return x if x.shape == self.padded else lax.pad(x, jnp.zeros((), x.dtype), widths)


def crop(x: Array, shape: Sequence[Any]) -> Array:
    return x if x.shape == tuple(shape) else lax.slice(x, [0] * x.ndim, shape)


def plan_tiles(
    block: Sequence[int | None], shapes: Sequence[tuple[Any, ...]], written: Sequence[int]
) -> tuple[tuple[Any, ...], list[Tile]]:
    """Returns the grid and each array's tile.

    `block` covers the leading axes. An array with fewer axes takes the last of its sizes, and
    an axis of size 1 is shared by all steps, both as in broadcasting.
    """
    rank = max(map(len, shapes), default=0)
    places = [[max(len(block) - len(shape), 0) + i for i in range(len(shape))] for shape in shapes]
    steps: dict[int, tuple[int, Any]] = {}  # a block axis's tile size and length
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
        if rank != len(block) and is_static(length):  # padding would multiply by the other axes
            step = min(step, next_power_of_two(length))
        steps[axis] = step, length
    counts = {axis: 1 if n == 0 else (n + step - 1) // step for axis, (step, n) in steps.items()}

    tiles = []
    for position, (shape, axes) in enumerate(zip(shapes, places, strict=True)):
        parts: list[tuple[Any, int | None, Any]] = []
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
