"""Pooling over shifted images: XLA's `reduce_window` is not vectorized."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array, lax

from maxjax.ops._shared.nans import guard_nan
from maxjax.ops._shared.sliding import SlidingWindow
from maxjax.ops._tuned._lowering import lowering
from maxjax.ops._tuned._taps import are_few, taps


def _suits(x: Array, identity: Any, combine: Any, windows: Sequence[SlidingWindow]) -> bool:
    return are_few(windows) and x.size >= 2**12


@lowering(_suits)
def by_taps(
    x: Array, identity: Any, combine: Callable[..., Array], windows: Sequence[SlidingWindow]
) -> Array:
    pooled = functools.reduce(combine, taps(x, windows, identity))
    return guard_nan(pooled) if combine is lax.max else pooled
