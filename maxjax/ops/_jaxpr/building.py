"""The terms that several families of primitives, and the patterns, are built from."""

import functools
from collections.abc import Callable, Iterable, Sequence

import jax.numpy as jnp
import numpy as np

from maxjax._kit.op import Spec
from maxjax._kit.shapes import as_size, is_static
from maxjax._kit.sizes import with_size
from maxjax._types.dim import Length
from maxjax.ops import logic, repeating, rounding, slicing
from maxjax.ops._jaxpr.sizes import LARGE, at
from maxjax.ops._jaxpr.terms import View, along, call, constant, pointwise, reshape
from maxjax.ops._shared.window import From, Span, Window

# How many elements go before an axis, after it and between its own. The first two may be negative.
Widths = tuple[Length, Length, int]


def cast(x: View, dtype: np.dtype) -> View:
    if x.dtype == dtype:
        return x
    if x.scalar is not None and (
        jnp.issubdtype(dtype, jnp.floating) or np.can_cast(x.dtype, dtype)
    ):
        with np.errstate(all="ignore"):
            return constant(np.array(x.scalar, x.dtype).astype(dtype)).placed([], x.shape)
    return pointwise("cast", functools.partial(rounding.cast, dtype=dtype), dtype, x)


def select(condition: View, yes: View, no: View) -> View:
    return pointwise("select", logic.where, yes.dtype, condition, yes, no)


def reduce(kind: str, op: Callable[..., object], x: View, axes: Iterable[int]) -> View:
    """Keeps the axes, at size 1."""
    axes = [axis for axis in axes if x.shape[axis] != 1]
    return along(kind, op, x, axes, reduces=True) if axes else x


def sliced(
    x: View, starts: Sequence[Length], shape: Sequence[Length], steps: Sequence[int] | None = None
) -> View:
    if tuple(shape) == x.shape:
        return x
    parts = zip(starts, map(as_size, shape), steps or [1] * len(shape), strict=True)
    spans = tuple(Span(From.START, as_size(start), n, step, n) for start, n, step in parts)
    window = Window(spans, tuple(span.length for span in spans))
    result = Spec(window.shape, x.dtype)
    return call(slicing.read_window, result, x, window=window, offsets=None, tensors=[])


def padded(x: View, value: View, widths: Sequence[Widths]) -> View:
    """Does what `lax.pad` does."""
    for axis, (_, _, between) in enumerate(widths):
        if between and x.shape[axis] != 0:
            x = _spaced(x, value, axis, between)
    sides = [side for before, after, _ in widths for side in (before, after)]
    added = [0 if _is_negative(side) else side for side in sides]
    if any(side != 0 for side in added):
        sizes = (as_size(sum(n)) for n in zip(added[::2], x.shape, added[1::2], strict=True))
        record = lambda tensor, fill: repeating.pad(tensor, added, value=fill)  # noqa: E731
        x = call(record, Spec(tuple(sizes), x.dtype), x, value)
    cut = [as_size(new - old) for new, old in zip(added, sides, strict=True)]
    sizes = (as_size(n - a - b) for a, n, b in zip(cut[::2], x.shape, cut[1::2], strict=True))
    return sliced(x, cut[::2], list(sizes))


def _is_negative(width: Length) -> bool:
    """A named width that changes its sign makes an op refuse the sizes."""
    return width < 0 if is_static(width) else min(at(width, LARGE + i) for i in range(4)) < 0


def _spaced(x: View, value: View, axis: int, between: int) -> View:
    rank, size = len(x.shape), x.shape[axis]
    columns = x.picked([*range(axis + 1), None, *range(axis + 1, rank)])
    rows = padded(columns, value, [(0, between * (i == axis + 1), 0) for i in range(rank + 1)])
    whole = reshape(rows, with_size(x.shape, axis, as_size(size * (between + 1))))
    return sliced(whole, [0] * rank, with_size(x.shape, axis, whole.shape[axis] - between))
