"""The geometry of a window that slides along an axis, for convolutions, pools and folds."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.roles import Ints
from maxjax._kit.shapes import at_most, show
from maxjax._kit.sizes import check_at_least
from maxjax._types.dim import Length
from maxjax.errors import ArgumentError
from maxjax.ops._shared import combining as combine
from maxjax.ops._shared.rereading import rereading
from maxjax.ops._shared.sharding import partitioned, splits

AXIS_NAMES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}

_Size = TypeVar("_Size", int, Length)


class SlidingWindow(NamedTuple):
    """A window of `size` elements, on an axis that is padded by `before` and `after`."""

    size: Length
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @classmethod
    def along(
        cls, rank: int, kernel_size: Ints, stride: Ints, dilation: Ints, padding: Ints
    ) -> list["SlidingWindow"]:
        """Returns the windows along `rank` axes that a pool's or fold's arguments describe."""
        margins = per_axis("padding", padding, rank, minimum=0)
        sizes = per_axis("kernel_size", kernel_size, rank)
        steps = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
        return list(map(cls, sizes, *steps, margins, margins))

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def padded(self, length: _Size) -> _Size:
        return length + self.before + self.after

    def count(self, length: _Size) -> _Size:
        """Returns how many places the window takes on an axis."""
        return (self.padded(length) - self.span) // self.stride + 1

    def extent(self, count: _Size) -> _Size:
        """Returns the length that `count` windows cover, padding included."""
        return (count - 1) * self.stride + self.span

    def cropped(self, count: _Size) -> _Size:
        """Returns the length that `count` windows cover, without the padding."""
        return self.extent(count) - self.before - self.after

    def positions(self, count: int) -> Array:
        """Returns the `[count, size]` indices that the windows cover in the padded axis."""
        starts, offsets = jnp.arange(count) * self.stride, jnp.arange(self.size) * self.dilation
        return starts[:, None] + offsets[None]


def per_axis(argument: str, value: Ints, rank: int, minimum: int = 1) -> tuple[int, ...]:
    """Returns a value for each of an image's `rank` axes, given that or one for them all."""
    values = value if isinstance(value, tuple) else (value,)
    if len(values) not in (1, rank):
        each = f" or ({', '.join(AXIS_NAMES[rank])})" if rank > 1 else ""
        raise ArgumentError(f"{argument} must be an int{each}, got {show(values)}.")
    check_at_least(minimum, **{argument: value})
    return values * (rank // len(values))


def overhang(
    argument: str, lengths: Sequence[Length], windows: Sequence[SlidingWindow]
) -> str | None:
    """Describes the first window that is larger than its padded axis, if there is one."""
    for name, length, window in zip(AXIS_NAMES[len(windows)], lengths, windows, strict=True):
        if not at_most(window.span, window.padded(length)):
            padding = window.before + window.after
            return f"the window spans {window.span}, but {argument} has {name} {length}" + (
                f", or {window.padded(length)} with padding." if padding else "."
            )
    return None


def pad_axis(
    x: Array, axis: int, window: SlidingWindow, value: float = 0, spacing: int = 1
) -> Array:
    """Adds a window's padding to an axis, whose elements end up `spacing` apart."""
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = (window.before, window.after, spacing - 1)
    return lax.pad(x, jnp.asarray(value, x.dtype), widths)


@rereading
def take_windows(padded: Array, axis: int, window: SlidingWindow) -> Array:
    """Replaces an axis, already padded, by two: the windows and their elements."""
    count = (padded.shape[axis] - window.span) // window.stride + 1
    return jnp.take(padded, window.positions(count), axis, mode="clip")


def add_windows(x: Array, axis: int, window: SlidingWindow, length: Length) -> Array:
    """Sums the windows in `axis` and the next into one axis, dropping the padding."""
    total = jnp.zeros((*x.shape[:axis], window.padded(length), *x.shape[axis + 2 :]), x.dtype)
    at = (*[slice(None)] * axis, window.positions(x.shape[axis]))
    kept = [*splits(x)[:axis], None, *splits(x)[axis + 2 :]]
    total = partitioned(kept, combine.add, total, at, x)
    return lax.slice_in_dim(total, window.before, window.before + length, axis=axis)
