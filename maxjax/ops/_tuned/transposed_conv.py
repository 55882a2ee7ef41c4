"""Transposed convolution without the zeros: XLA spreads `x` out and multiplies the gaps too.

Pixels of the result that are a stride apart, a phase, meet the same few taps of the filter. So
each phase is an ordinary convolution of `x` itself.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.dtypes import at_least_float32, is_float, precision
from maxjax.ops._shared.sliding import SlidingWindow
from maxjax.ops._tuned._lowering import lowering

_MOST_PHASES = 16

# Along one axis: the taps of a phase, and the padding that gives it its share of the result.
_Phase = tuple[slice, tuple[int, int]]


def _suits(x: Array, filter: Array, windows: Sequence[SlidingWindow]) -> bool:
    rows, columns = windows
    return (
        is_float(x.dtype)
        and 1 < rows.stride * columns.stride <= _MOST_PHASES
        and all(w.dilation == 1 and w.size >= w.stride for w in windows)
        and all(0 <= w.before < w.size and w.after < w.size for w in windows)
        and all(length >= w.size for w, length in zip(windows, x.shape[1:3], strict=True))
    )


def _suits_channels(x: Array, filter: Array, windows: Sequence[SlidingWindow]) -> bool:
    # Zeros that evened out the phases' taps would turn an infinity in `x` into NaN.
    return _suits(x, filter, windows) and all(w.size % w.stride == 0 for w in windows)


@lowering(_suits_channels)
def by_channels(x: Array, filter: Array, windows: Sequence[SlidingWindow]) -> Array:
    """Computes phases that all have as many taps as the channels of one convolution."""
    rows, columns = windows
    _, *image, channels = x.shape
    height, width = map(SlidingWindow.cropped, windows, image)
    taps = rows.size // rows.stride, columns.size // columns.stride
    split = filter.reshape(taps[0], rows.stride, taps[1], columns.stride, *filter.shape[2:])
    kernel = split[::-1, :, ::-1].transpose(0, 2, 5, 1, 3, 4).reshape(*taps, channels, -1)
    padding = [
        (count - 1 - w.before // w.stride, -(-(w.before + length) // w.stride) - given)
        for w, count, given, length in zip(windows, taps, image, (height, width), strict=True)
    ]
    phases = _convolve(x, kernel, padding)
    woven = phases.reshape(*phases.shape[:3], rows.stride, -1).swapaxes(2, 3)
    woven = woven.reshape(len(x), phases.shape[1] * rows.stride, -1, filter.shape[2])
    top, left = (w.before % w.stride for w in windows)
    return woven[:, top : top + height, left : left + width]


@lowering(_suits)
def by_phases(x: Array, filter: Array, windows: Sequence[SlidingWindow]) -> Array:
    batch, *image, _ = x.shape
    height, width = map(SlidingWindow.cropped, windows, image)
    rows, columns = map(_phases, windows, image, (height, width))

    def phase(row: _Phase, column: _Phase) -> Array:
        (row_taps, row_padding), (column_taps, column_padding) = row, column
        kernel = filter[row_taps, column_taps][::-1, ::-1].swapaxes(2, 3)
        return _convolve(x, kernel, (row_padding, column_padding))

    woven = jnp.stack([jnp.stack([phase(row, column) for column in columns], 3) for row in rows], 2)
    return woven.reshape(batch, woven.shape[1] * len(rows), -1, filter.shape[2])[:, :height, :width]


def _convolve(x: Array, kernel: Array, padding: Sequence[tuple[int, int]]) -> Array:
    return lax.conv_general_dilated(
        at_least_float32(x),
        at_least_float32(kernel),
        window_strides=(1, 1),
        padding=padding,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=precision(),
    )


def _phases(window: SlidingWindow, length: int, result_length: int) -> list[_Phase]:
    count = -(-result_length // window.stride)
    phases = []
    for phase in range(window.stride):
        shift, first = divmod(phase + window.before, window.stride)
        taps = len(range(first, window.size, window.stride))
        padding = taps - 1 - shift, count + shift - length
        phases.append((slice(first, None, window.stride), padding))
    return phases
