"""Ops that make a tensor from numbers: constants, evenly spaced values and one-hot rows."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._dispatch.define import composite, op_with, settle_size
from maxjax._ir.program import Literal
from maxjax._kit.checks import require
from maxjax._kit.dtypes import (
    allowed_dtype,
    at_least_float32,
    check_integer,
    check_real,
    index_dtype,
    is_complex,
    is_float,
    is_inexact,
    is_integer,
)
from maxjax._kit.op import Spec
from maxjax._kit.padding import true_size, with_tail
from maxjax._kit.roles import DeviceLike, DTypeLike, Exact, Indices, Size, Sizes
from maxjax._kit.shapes import as_size, check_axis, check_rank, is_static, is_tensor
from maxjax._kit.sizes import check_broadcasts_to, check_not_negative, may_equal
from maxjax._kit.traits import PARALLEL, SIZED, Mixes
from maxjax._types.arrays import Shaped
from maxjax._types.defaults import resolve_dtype
from maxjax._types.dim import Length
from maxjax.dtype import DType
from maxjax.errors import ArgumentError, ShapeError, UsageError
from maxjax.ops._shared.numbers import as_element, as_number, check_fits
from maxjax.ops._shared.rereading import spread
from maxjax.ops._shared.sharding import sharded_alike


@composite
def full(
    shape: Sizes, value: object, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Array:
    """Returns a tensor that holds `value` everywhere, in the default dtype unless one is given.

    Raises:
        ValueError: If `value` is an integer that the dtype cannot hold.

    Example:
        >>> F.full([2], 7, dtype=DType.int8).tolist()
        [7, 7]
    """
    dtype = resolve_dtype(dtype, device)
    return _full(shape, as_element("value", value, dtype), dtype, device)


@composite
def zeros(
    shape: Sizes, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Array:
    """Returns a tensor of zeros, in the default dtype unless one is given.

    Example:
        >>> F.zeros([2]).tolist()
        [0.0, 0.0]
    """
    return _full(shape, 0, resolve_dtype(dtype, device), device)


@composite
def ones(
    shape: Sizes, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Array:
    """Returns a tensor of ones, in the default dtype unless one is given.

    Example:
        >>> F.ones([2]).tolist()
        [1.0, 1.0]
    """
    return _full(shape, 1, resolve_dtype(dtype, device), device)


@composite
def full_like(input: Any, value: object) -> Array:
    """Returns `value` everywhere, in the shape, dtype and device of a tensor, array or type.

    Example:
        >>> F.full_like(jnp.array([1, 2]), 7).tolist()
        [7, 7]
    """
    if not (hasattr(input, "shape") and hasattr(input, "dtype")):
        raise UsageError(
            f"input must be a tensor, an array or a TensorType, got {type(input).__name__}.\n"
            "F.full, F.zeros and F.ones take a shape."
        )
    dtype = DType(input.dtype)
    value = as_element("value", value, dtype)
    if isinstance(input, jax.Array) or hasattr(input, "__array__"):
        return _full_like(input, value)
    return _full(input.shape, value, dtype, getattr(input, "device", None))


@composite
def zeros_like(input: Any) -> Array:
    """Returns zeros in the shape, dtype and device of a tensor, array or type.

    Example:
        >>> F.zeros_like(jnp.array([1, 2])).tolist()
        [0, 0]
    """
    return full_like(input, 0)


@composite
def ones_like(input: Any) -> Array:
    """Returns ones in the shape, dtype and device of a tensor, array or type.

    Example:
        >>> F.ones_like(jnp.array([1, 2])).tolist()
        [1, 1]
    """
    return full_like(input, 1)


def _filled(shape: tuple[int, ...], value: Array, dtype: np.dtype) -> Array:
    check_not_negative(shape=shape)
    check_broadcasts_to(shape, value=value)
    if not is_complex(dtype):
        check_real(value=value)
    return spread(value.astype(dtype), shape)


@op_with(axes=PARALLEL, rowwise=True)
def _full(shape: Sizes, value: Exact, dtype: DTypeLike, device: DeviceLike | None) -> Array:
    return _filled(shape, value, dtype)


@op_with(axes=PARALLEL, rowwise=True)
def _full_like(input: Exact, value: Exact) -> Array:
    return sharded_alike(input, _filled(input.shape, value, input.dtype))[1]


@composite
def arange(
    start: Any,
    stop: Any,
    step: Any = 1,
    out_dim: Size | None = None,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Array:
    """Returns `start`, `start + step` and so on, up to but not including `stop`.

    The length is NumPy's: `ceil((stop - start) / step)`, or 0. The bounds are numbers, dims or
    rank-0 tensors. Whatever they are, the dtype is the default one unless one is given.

    Args:
        out_dim: The length, or a name for it. Bounds that are tensors need it.

    Example:
        >>> F.arange(0, 7, 3, dtype=DType.int32).tolist()
        [0, 3, 6]
    """
    dtype = resolve_dtype(dtype, device)
    start, stop, step = as_number("start", start), as_number("stop", stop), as_number("step", step)
    if not is_tensor(step) and step == 0:
        raise ArgumentError("step must not be 0.")
    length = _known_length(start, stop, step)
    if length is None:
        if out_dim is None:
            raise ArgumentError(
                "the length depends on the values of the bounds, so out_dim must give or name it."
                '\nPass, say, out_dim="steps".'
            )
        out_dim = settle_size("out_dim", out_dim, lambda: _arange_length(start, stop, step))
        return _arange_between(start, stop, step, out_dim, dtype, device)
    out_dim = length if out_dim is None else settle_size("out_dim", out_dim, lambda: length)
    if is_static(length):
        start, step = _as_elements(start, step, length, dtype)
    return _arange(start, step, length, out_dim, dtype, device)


def _arange_rule(
    start: Shaped, step: Shaped, length: Length, out_dim: Length, dtype: np.dtype, device: object
) -> Spec:
    check_not_negative(**{"the length (stop - start) / step": length})
    if not may_equal(length, out_dim):
        raise ShapeError(f"out_dim is {out_dim}, but the range has {length} elements.")
    return Spec((out_dim,), dtype)


def _count_from_zero(
    start: object, step: object, out_dim: Length, dtype: np.dtype, **_: object
) -> Length | None:
    known = [x.evaluate().item() for x in (start, step) if isinstance(x, Literal)]
    return out_dim if known == [0, 1] and dtype.itemsize >= 4 else None  # a narrower one may wrap


@op_with(rule=_arange_rule, axes=SIZED, index_bound=_count_from_zero)
def _arange(
    start: Exact,
    step: Exact,
    length: Size,
    out_dim: Size,
    dtype: DTypeLike,
    device: DeviceLike | None,
) -> Array:
    _arange_rule(start, step, length, out_dim, dtype, device)
    return _progression(start, step, out_dim, dtype)


@op_with(name="arange", axes=SIZED)
def _arange_between(
    start: Exact,
    stop: Exact,
    step: Exact,
    out_dim: Size,
    dtype: DTypeLike,
    device: DeviceLike | None,
) -> Array:
    check_not_negative(out_dim=out_dim)
    length = _measured_length(start, stop, step)
    message = f"out_dim is {out_dim}, but the range has {{}} elements."
    require(length == true_size(out_dim), message, length, ShapeError)
    return _progression(start, step, out_dim, dtype)


@composite
def linspace(
    start: Any,
    stop: Any,
    num: Size,
    *,
    dtype: DTypeLike = DType.float32,
    device: DeviceLike | None = None,
) -> Array:
    """Returns `num` evenly spaced values from `start` to `stop`, both included.

    The bounds are numbers or rank-0 tensors. An integer dtype rounds the values down.

    Example:
        >>> F.linspace(0, 1, 5).tolist()
        [0.0, 0.25, 0.5, 0.75, 1.0]
    """
    return _linspace(start, stop, num, resolve_dtype(dtype, device), device)


@op_with(axes=SIZED)
def _linspace(
    start: Exact, stop: Exact, num: Size, dtype: DTypeLike, device: DeviceLike | None
) -> Array:
    check_rank(0, start=start, stop=stop)
    check_not_negative(num=num)
    if not is_complex(dtype):
        check_real(start=start, stop=stop)
    wide = allowed_dtype(jnp.complex128 if is_complex(dtype) else jnp.float64)
    start, stop = start.astype(wide), stop.astype(wide)
    index = lax.iota(index_dtype(), num)
    # XLA would multiply by the reciprocal of a constant, which makes whole steps inexact.
    steps = lax.optimization_barrier(jnp.maximum(jnp.asarray(true_size(num)) - 1, 1))
    values = start + index.astype(wide) * ((stop - start) / steps.astype(wide))
    values = jnp.where(index == steps, stop, values)
    return (jnp.floor(values) if is_integer(dtype) else values).astype(dtype)


@composite
def one_hot(
    indices: Indices,
    num_classes: Size | None = None,
    *,
    axis: int = -1,
    dtype: DTypeLike = DType.int64,
) -> Array:
    """Adds an axis of `num_classes` zeros, with a 1 at each index.

    Args:
        num_classes: By default the largest index plus 1. A graph needs it, or a name for it,
            and `jax.jit` needs an int.
        axis: Where the new axis is in the result.

    Raises:
        IndexError: If an index is outside `[0, num_classes)`. Under a user's own `jax.jit` it
            gives zeros.

    Example:
        >>> F.one_hot(jnp.array([2, 0]), 3).tolist()
        [[0, 0, 1], [1, 0, 0]]
    """
    num_classes = settle_size("num_classes", num_classes, lambda: _count_classes(indices))
    return _one_hot(indices, num_classes, axis, dtype)


@op_with(name="one_hot", axes=Mixes(None, 0))
def _count_classes(indices: Indices) -> Array:
    check_integer(indices=indices)
    return indices.astype(index_dtype()).max(initial=-1) + 1


@op_with(axes=SIZED)
def _one_hot(indices: Indices, num_classes: Size, axis: int, dtype: DTypeLike) -> Array:
    check_integer(indices=indices)
    check_not_negative(num_classes=num_classes)
    axis = check_axis(axis, indices.ndim + 1)
    indices = with_tail(indices, 0).astype(index_dtype())
    least = indices.min(initial=0)
    culprit = jnp.where(least < 0, least, indices.max(initial=-1))
    message = f"index {{}} is out of range for {num_classes} classes."
    require((least >= 0) & (culprit < true_size(num_classes)), message, culprit)
    return jax.nn.one_hot(indices, num_classes, dtype=dtype, axis=axis)


def _known_length(start: Any, stop: Any, step: Any) -> Length | None:
    """Returns the length as an int or a dim, or None if it takes a run to find it."""
    bounds = start, stop, step
    if any(map(is_tensor, bounds)):
        return None
    floats = [bound for bound in bounds if isinstance(bound, float)]
    if not all(map(math.isfinite, floats)):
        raise ArgumentError(f"start, stop and step must be finite, got {start}, {stop} and {step}.")
    if floats and all(isinstance(bound, int | float) for bound in bounds):
        return max(math.ceil((stop - start) / step), 0)
    if not all(bound.is_integer() for bound in floats):
        return None
    start, stop, step = (int(bound) if isinstance(bound, float) else bound for bound in bounds)
    if is_static(step) and step < 0:
        start, stop, step = stop, start, -step
    length = as_size((stop - start + step - 1) // step)
    return max(length, 0) if is_static(length) else length


def _as_elements(start: object, step: object, length: int, dtype: DType) -> tuple[Any, Any]:
    """Returns a start and a step as operands, once the values are known to fit the dtype."""
    if not (isinstance(start, int | float) and isinstance(step, int | float)):
        return start, step
    if length == 0:
        return 0, 1
    check_fits("start", start, dtype)
    check_fits("the last value", start + (length - 1) * step, dtype)
    if dtype.is_integral() and isinstance(start, int) and isinstance(step, int):
        return as_element("start", start, dtype), step if length > 1 else 1
    return float(start), float(step)


def _measured_length(start: Exact, stop: Exact, step: Exact) -> Array:
    check_rank(0, start=start, stop=stop, step=step)
    check_real(start=start, stop=stop, step=step)
    require(step != 0, "step must not be 0.", error=ArgumentError)
    floats = [at_least_float32(x).dtype for x in (start, stop, step) if is_float(x.dtype)]
    # The narrowest float decides, as in NumPy: in float64, a float32 0.3 / 0.1 exceeds 3.
    dtype = min(floats, key=lambda dtype: dtype.itemsize, default=index_dtype())
    start, stop, step = (bound.astype(dtype) for bound in (start, stop, step))
    length = jnp.ceil((stop - start) / step) if floats else -((start - stop) // step)
    require(jnp.isfinite(length), "start, stop and step must be finite.", error=ArgumentError)
    return jnp.maximum(length, 0).astype(index_dtype())


_arange_length = op_with(name="arange", axes=PARALLEL)(_measured_length)


def _progression(start: Array, step: Array, length: int, dtype: np.dtype) -> Array:
    """Returns `start + i * step`: in integers if all are, and otherwise in the widest float."""
    is_whole = not any(map(is_inexact, (start.dtype, step.dtype, dtype)))
    wide = index_dtype() if is_whole else allowed_dtype(jnp.float64)
    return (start.astype(wide) + lax.iota(wide, length) * step.astype(wide)).astype(dtype)
