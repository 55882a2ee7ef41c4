"""Reading and replacing a window of a tensor."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._dispatch.define import composite, op_with
from maxjax._dispatch.handles import shape_of
from maxjax._kit.checks import none_failed, require
from maxjax._kit.dtypes import index_dtype, is_inexact
from maxjax._kit.op import Op, Spec
from maxjax._kit.packed import Packed, in_form_of
from maxjax._kit.padding import fit, is_padded, take_range, true_shape, true_size, with_tail
from maxjax._kit.roles import Exact, Exacts, Operand
from maxjax._kit.shapes import at_most, broadcast_shapes, is_static, show
from maxjax._kit.signature import dims_in
from maxjax._kit.sizes import may_equal
from maxjax._kit.traits import SIZED
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Length, names_in
from maxjax.errors import DTypeError, OutOfRangeError, ShapeError
from maxjax.ops._shared.window import (
    From,
    Span,
    Window,
    fill_bounds,
    index_scalar,
    plan_window,
    traced_range,
)


@composite
def slice_tensor(x: Operand, indices: object) -> Array:
    """Returns the part of `x` that `indices` select, by NumPy's basic indexing.

    Args:
        indices: A sequence of ints, slices, `None`, at most one `...`, one-element integer
            tensors and `(slice, size)` pairs. A bound may be a `Dim` or a tensor. A pair gives
            or names the size of its axis, which a slice with tensor bounds needs in a graph.
            Bounds are clamped as in NumPy, unless one is a named dim: the model then checks them
            when it runs.

    Raises:
        IndexError: If an index is out of range.

    Example:
        >>> F.slice_tensor(jnp.arange(6).reshape(2, 3), [-1, slice(None, None, -2)]).tolist()
        [5, 3]
    """
    return read_window(x, *plan_window(shape_of(x), indices))


def _check_window(shape: Sequence[Length], window: Window) -> None:
    is_sized = not dims_in((tuple(shape), window))
    for axis, (span, size) in enumerate(zip(window.spans, shape, strict=True)):
        length, declared = span.length, span.declared
        if is_static(length) and is_static(declared) and not may_equal(length, declared):
            raise ShapeError(f"the slice of axis {axis} has size {length}, not {declared}.")
        if is_sized:
            _check_span(span, size, f"axis {axis} of size {size}")


def _read_rule(x: Spec, window: Window, offsets: Spec | None, tensors: list[Spec]) -> Spec:
    _check_window(x.shape, window)
    return Spec(window.shape, x.dtype)


def _takes_whole_rows(x: Shaped, window: Window, **_: object) -> bool:
    if not window.spans or window.spans[0] != (From.START, 0, x.shape[0], 1, x.shape[0]):
        return False
    within = dims_in(Window(window.spans[1:], ()))
    return set(names_in(x.shape[:1])).isdisjoint(names_in(within))


@op_with(name="slice_tensor", id="slice", rule=_read_rule, axes=SIZED, rowwise=_takes_whole_rows)
def read_window(x: Operand, window: Window, offsets: Exact | None, tensors: Exacts) -> Array:
    located, ok = _locate(true_shape(x), window, offsets, tensors, strict=False)
    if any(span.length == 0 for span in window.spans):
        return jnp.zeros(window.shape, x.dtype)
    for axis, (span, (first, step)) in enumerate(zip(window.spans, located, strict=True)):
        x = _take(x, axis, first, span.length, step)
    x = fit(x, [span.declared for span in window.spans]).reshape(window.shape)
    return x if ok is None else jnp.where(ok, x, _fill_value(x.dtype))


def _take(x: Array, axis: int, first: Any, length: Any, step: Any) -> Array:
    if is_padded(length) or not is_static(step):
        return take_range(x, axis, first, length, step)
    extent = (length - 1) * abs(step) + 1
    low = first if step > 0 else first - extent + 1
    if isinstance(low, Array):
        x = lax.dynamic_slice_in_dim(x, low, extent, axis, allow_negative_indices=False)
        low = 0
    x = lax.slice_in_dim(x, low, low + extent, abs(step), axis)
    return x if step > 0 else jnp.flip(x, axis)


def _fill_value(dtype: np.dtype) -> Array:
    """What JAX's own gather reads out of range."""
    if is_inexact(dtype) or dtype == jnp.bool_:
        return jnp.asarray(jnp.nan).astype(dtype)
    return jnp.asarray(jnp.iinfo(dtype).min or jnp.iinfo(dtype).max, dtype)


def _locate(
    shape: Sequence[int],
    window: Window,
    offsets: Array | None,
    tensors: Sequence[Array],
    *,
    strict: bool,
) -> tuple[list[tuple[Any, Any]], Array | None]:
    """Returns each axis's first position and step, and whether the tensors are in range."""
    _check_window(shape, window)
    next_offset = iter(() if offsets is None else offsets.astype(index_dtype()))
    next_tensor = iter(tensors)
    located, verdicts = [], []
    for axis, (span, whole) in enumerate(zip(window.spans, shape, strict=True)):
        first, step, size = span.start, true_size(span.step), true_size(whole)
        where = f"axis {axis} of size {whole}"
        if span.source is From.START:
            first = true_size(first)
        elif span.source is From.OFFSET:
            first = next(next_offset)
        elif span.source is From.INDEX:
            index = index_scalar(next(next_tensor))
            verdicts.append((index >= -size) & (index < size))
            require(verdicts[-1], f"index {{}} is out of range for {where}.", index)
            first = jnp.where(index < 0, index + size, index)
        else:
            start, stop, step = fill_bounds(span.start, next_tensor)
            for bound in (jnp.asarray(b) for b in (start, stop) if strict and b is not None):
                verdicts.append((bound >= -size) & (bound <= size))
                require(verdicts[-1], f"the bound {{}} is out of range for {where}.", bound)
            first, length = traced_range(start, stop, step, size)
            verdicts.append((length == true_size(span.length)) & (step != 0))
            message = f"the slice of {where} has size {{}}, not {span.length}."
            require(verdicts[-1], message, length)
        located.append((first, step))
    return located, functools.reduce(operator.and_, verdicts) if verdicts else None


def _check_span(span: Span, size: Length, where: str) -> None:
    """Checks the bounds that were taken on trust because a dim was named."""
    if span.source is From.INDEX and size == 0:
        raise OutOfRangeError(f"every index is out of range for {where}.")
    if span.source is From.BOUNDS and not at_most(span.length, size):
        raise OutOfRangeError(f"a slice of size {span.length} does not fit {where}.")
    if span.source is not From.START or span.length == 0:
        return
    last = span.start + (span.length - 1) * span.step
    low, high = (last, span.start) if is_static(span.step) and span.step < 0 else (span.start, last)
    if not (at_most(0, span.length) and at_most(0, low) and at_most(high + 1, size)):
        raise OutOfRangeError(
            f"positions {span.start} to {last} are out of range for {where}.\n"
            "Bounds are not clamped in a store, on an empty named axis, or where one of them is a "
            "named dim."
        )


def check_source_dtype(source: Shaped, dtype: np.dtype) -> None:
    if source.dtype != dtype:
        raise DTypeError(
            f"source is {source.dtype} but destination is {dtype}.\nCast it with F.cast."
        )


def _check_source(
    source: Shaped, dtype: np.dtype, shape: Sequence[Length], broadcast: bool
) -> None:
    check_source_dtype(source, dtype)
    given = broadcast_shapes(source=source.shape, target=shape) if broadcast else source.shape
    if tuple(given) != tuple(shape):
        raise ShapeError(f"source must have shape {show(shape)}, got {show(source.shape)}.")


def _write_rule(destination: Spec, source: Spec, window: Window, *rest: object) -> list[Spec]:
    _offsets, _tensors, broadcast = rest
    _check_window(destination.shape, window)
    _check_source(source, destination.dtype, window.shape, bool(broadcast))
    return [destination]


def _write(
    destination: Operand,
    source: Operand,
    window: Window,
    offsets: Exact | None,
    tensors: Exacts,
    broadcast: bool,
) -> list[Array | Packed]:
    """Replaces a window, unless it is out of range or an earlier check of the run has failed."""
    _check_source(source, destination.dtype, window.shape, broadcast)
    located, ok = _locate(true_shape(destination), window, offsets, tensors, strict=True)
    lengths = [span.length for span in window.spans]
    if any(length == 0 for length in lengths):
        return [destination]
    ok = ok if none_failed() is None else none_failed()

    def update(old: Array, new: Array) -> Array:
        declared = [span.declared for span in window.spans]
        new = fit(jnp.broadcast_to(new, window.shape).reshape(declared), lengths)
        if all(is_static(step) and step == 1 for _, step in located):
            corner = [jnp.asarray(first).astype(index_dtype()) for first, _ in located]
            writes = ok
            for axis, length in enumerate(lengths):
                if is_padded(length):
                    new, corner[axis], inside = _moved_back(new, axis, corner[axis], length, old)
                    writes = inside if writes is None else writes & inside
            if writes is not None:
                new = jnp.where(writes, new, lax.dynamic_slice(old, corner, new.shape))
            return lax.dynamic_update_slice(old, new, corner)
        axes = [f + jnp.arange(n) * step for (f, step), n in zip(located, lengths, strict=True)]
        axes = [
            with_tail(x, n, shape=[m]) for x, n, m in zip(axes, old.shape, lengths, strict=True)
        ]
        if ok is not None:
            axes[0] = jnp.where(ok, axes[0], old.shape[0])
        return old.at[jnp.ix_(*axes)].set(new, mode="drop")

    # Without the barrier, JAX 0.10 may fuse in a source that overlaps, and overwrite it midway.
    updated = jax.tree.map(update, destination, in_form_of(destination, source))
    return [lax.optimization_barrier(updated)]


def _moved_back(
    new: Array, axis: int, first: Array, length: Length, old: Array
) -> tuple[Array, Array, Array]:
    """Returns a padded part, a start from which its whole bucket fits, and where it holds data."""
    width = min(int(length), old.shape[axis])
    start = jnp.minimum(first, old.shape[axis] - width)
    at = jnp.arange(width) - (first - start)
    inside = jnp.expand_dims((at >= 0) & (at < true_size(length)), range(1, new.ndim - axis))
    return jnp.take(new, at, axis, mode="clip"), start, inside


write_window = Op(
    _write, "buffer_store_slice", _write_rule, SIZED, updates=1, takes_packed=True, id="store"
)
