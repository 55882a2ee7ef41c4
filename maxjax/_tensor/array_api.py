"""What `Tensor.__array_namespace__` returns: the functions of the array API that `F` has.

They have the standard's names and defaults, and give Tensors. Result dtypes are those of `F`.
"""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import numpy as np

from maxjax._dispatch import host, mode
from maxjax._dispatch.handles import device_of, shape_of
from maxjax._kit.roles import Axes, Ints
from maxjax._kit.shapes import broadcast_shapes, check_axes, check_axis, is_tensor
from maxjax._types.arrays import TensorLike
from maxjax._types.defaults import resolve_dtype
from maxjax._types.device import DeviceLike
from maxjax._types.dim import Dim, DimLike
from maxjax._types.shape import ShapeLike
from maxjax.dtype import DType, DTypeLike
from maxjax.errors import ArgumentError
from maxjax.ops import (
    arithmetic,
    comparisons,
    complex_numbers,
    creation,
    exponentials,
    gathering,
    joining,
    logic,
    matrices,
    ordering,
    placement,
    products,
    reductions,
    reordering,
    repeating,
    rounding,
    scans,
    shaping,
    statistics,
    trigonometry,
)
from maxjax.ops.indexing import selected

if TYPE_CHECKING:
    from maxjax._dispatch.overloads import Tensor

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Flag = builtins.bool

__array_api_version__ = "2024.12"
VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")

e, inf, nan, pi, newaxis = math.e, math.inf, math.nan, math.pi, None
bool, complex64, complex128 = DType.bool, DType.complex64, DType.complex128
int8, int16, int32, int64 = DType.int8, DType.int16, DType.int32, DType.int64
uint8, uint16, uint32, uint64 = DType.uint8, DType.uint16, DType.uint32, DType.uint64
float32, float64 = DType.float32, DType.float64


def _on_tensors(function: Callable[_P, _R]) -> Callable[_P, _R]:
    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return mode.giving_tensors(function, *args, **kwargs)

    return call


def _each(*ops: Callable[..., object]) -> list[Callable[..., Tensor]]:
    return [functools.wraps(op)(functools.partial(mode.giving_tensors, op)) for op in ops]


add, subtract, multiply = _each(arithmetic.add, arithmetic.sub, arithmetic.mul)
divide, floor_divide, remainder = _each(arithmetic.div, arithmetic.floor_div, arithmetic.mod)
abs, negative, positive = _each(arithmetic.abs, arithmetic.negate, placement.constant)
pow, square, reciprocal = _each(arithmetic.pow, arithmetic.square, arithmetic.reciprocal)
maximum, minimum = _each(arithmetic.elementwise_max, arithmetic.elementwise_min)
sign, sqrt = _each(arithmetic.sign, exponentials.sqrt)
exp, expm1, log = _each(exponentials.exp, exponentials.expm1, exponentials.log)
log1p, log2, log10 = _each(exponentials.log1p, exponentials.log2, exponentials.log10)
sin, cos, tan = _each(trigonometry.sin, trigonometry.cos, trigonometry.tan)
asin, acos = _each(trigonometry.asin, trigonometry.acos)
atan, atan2 = _each(trigonometry.atan, trigonometry.atan2)
sinh, cosh, tanh = _each(trigonometry.sinh, trigonometry.cosh, trigonometry.tanh)
asinh, acosh, atanh = _each(trigonometry.asinh, trigonometry.acosh, trigonometry.atanh)
ceil, floor, round, trunc = _each(rounding.ceil, rounding.floor, rounding.round, rounding.trunc)
real, imag, conj = _each(complex_numbers.real, complex_numbers.imag, complex_numbers.conj)
equal, not_equal = _each(comparisons.equal, comparisons.not_equal)
less, less_equal = _each(comparisons.less, comparisons.less_equal)
greater, greater_equal = _each(comparisons.greater, comparisons.greater_equal)
isfinite, isinf, isnan = _each(comparisons.is_finite, comparisons.is_inf, comparisons.is_nan)
logical_and, logical_or = _each(logic.logical_and, logic.logical_or)
logical_not, logical_xor, where = _each(logic.logical_not, logic.logical_xor, logic.where)
matmul, tensordot = _each(products.matmul, products.tensordot)
tril, triu = _each(matrices.tril, matrices.triu)
flip, roll = _each(reordering.flip, reordering.roll)
broadcast_to, stack = _each(shaping.broadcast_to, joining.stack)
take_along_axis, searchsorted = _each(gathering.take_along_axis, ordering.searchsorted)


def _reduced(
    op: Callable[..., object], x: Tensor, axis: Axes, keepdims: _Flag, **options: object
) -> Tensor:
    axes = tuple(range(x.ndim)) if axis is None else axis  # for None, `F` keeps just one axis
    return mode.giving_tensors(op, x, axis=axes, keepdims=keepdims, **options)


def _reduction(op: Callable[..., object]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, /, *, axis: Axes = None, keepdims: _Flag = False) -> Tensor:
        return _reduced(op, x, axis, keepdims)

    return reduce


def _accumulation(op: Callable[..., object]) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: _Flag = False
    ) -> Tensor:
        return _reduced(op, asarray(x, dtype=dtype), axis, keepdims)

    return reduce


def _spread(op: Callable[..., object]) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor, /, *, axis: Axes = None, correction: float = 0, keepdims: _Flag = False
    ) -> Tensor:
        return _reduced(op, x, axis, keepdims, ddof=correction)

    return reduce


def _running(op: Callable[..., object], identity: int) -> Callable[..., Tensor]:
    def scan(
        x: Tensor,
        /,
        *,
        axis: int | None = None,
        dtype: DTypeLike | None = None,
        include_initial: _Flag = False,
    ) -> Tensor:
        axis = _only_axis(x, axis)
        result = mode.giving_tensors(op, asarray(x, dtype=dtype), axis)
        if not include_initial:
            return result
        widths = [int(place == 2 * axis) for place in range(2 * x.ndim)]
        return mode.giving_tensors(repeating.pad, result, widths, value=identity)

    return scan


def _only_axis(x: Tensor, axis: int | None) -> int:
    if axis is None and x.ndim != 1:
        raise ArgumentError(f"axis is required unless x has rank 1, and it has rank {x.ndim}.")
    return check_axis(axis or 0, x.ndim)


all, any = _reduction(reductions.all), _reduction(reductions.any)
max, min = _reduction(reductions.max), _reduction(reductions.min)
argmax, argmin = _reduction(reductions.argmax), _reduction(reductions.argmin)
mean, count_nonzero = _reduction(reductions.mean), _reduction(reductions.count_nonzero)
sum, prod = _accumulation(reductions.sum), _accumulation(reductions.prod)
std, var = _spread(statistics.std), _spread(statistics.var)
cumulative_sum, cumulative_prod = _running(scans.cumsum, 0), _running(scans.cumprod, 1)


def _dtype_for(values: object) -> DType | None:
    """The standard makes ints of Python's ints, where `F` gives them the default float."""
    kind = host.from_python(values, None, "the values").dtype.kind
    return {"b": bool, "i": int64, "u": uint64}.get(kind)


@_on_tensors
def asarray(
    obj: TensorLike,
    /,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    copy: _Flag | None = None,
) -> Tensor:
    """A store to the result never reaches `obj`, whatever `copy` says."""
    if dtype is None and not (is_tensor(obj) or isinstance(obj, Dim | np.generic)):
        dtype = _dtype_for(obj)
    return placement.constant(obj, dtype or (int64 if isinstance(obj, Dim) else None), device)


def astype(
    x: Tensor, dtype: DTypeLike, /, *, copy: _Flag = True, device: DeviceLike | None = None
) -> Tensor:
    return asarray(x, dtype=dtype, device=device)


@_on_tensors
def arange(
    start: float | Dim,
    /,
    stop: float | Dim | None = None,
    step: float | Dim = 1,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    bounds = (0, start, step) if stop is None else (start, stop, step)
    if dtype is None and builtins.all(isinstance(x, int | Dim | np.integer) for x in bounds):
        dtype = int64
    return creation.arange(*bounds, dtype=dtype, device=device)


@_on_tensors
def linspace(
    start: float,
    stop: float,
    /,
    num: int,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    endpoint: _Flag = True,
) -> Tensor:
    dtype = resolve_dtype(dtype)
    return creation.linspace(start, stop, num + (not endpoint), dtype=dtype, device=device)[:num]


def full(
    shape: DimLike | ShapeLike,
    fill_value: TensorLike,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    return broadcast_to(asarray(fill_value, dtype=dtype, device=device), shape)


def full_like(
    x: Tensor,
    /,
    fill_value: TensorLike,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    return full(x.shape, fill_value, dtype=dtype or x.dtype, device=device or device_of(x))


zeros, ones, eye = _each(creation.zeros, creation.ones, matrices.eye)
zeros_like, ones_like = (functools.partial(full_like, fill_value=value) for value in (0, 1))
empty, empty_like = zeros, zeros_like


def clip(x: Tensor, /, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    x = asarray(x) if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


@_on_tensors
def reshape(x: Tensor, /, shape: ShapeLike, *, copy: _Flag | None = None) -> Tensor:
    return shaping.reshape(x, shape)


@_on_tensors
def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    return shaping.permute(x, axes)


@_on_tensors
def matrix_transpose(x: Tensor, /) -> Tensor:
    return shaping.transpose(x, -1, -2)


def moveaxis(x: Tensor, source: Ints, destination: Ints, /) -> Tensor:
    old, new = check_axes(source, x.ndim, "source"), check_axes(destination, x.ndim, "destination")
    if len(old) != len(new):
        raise ArgumentError(f"source has {len(old)} axes, but destination has {len(new)}.")
    order = [axis for axis in range(x.ndim) if axis not in old]
    for place, axis in sorted(zip(new, old, strict=True)):
        order.insert(place, axis)
    return permute_dims(x, order)


@_on_tensors
def expand_dims(x: Tensor, /, axis: int = 0) -> Tensor:
    return shaping.unsqueeze(x, axis)


@_on_tensors
def squeeze(x: Tensor, /, axis: Ints) -> Tensor:
    axes = sorted(check_axes(axis, x.ndim), reverse=True)
    return functools.reduce(shaping.squeeze, axes, asarray(x))


def broadcast_arrays(*arrays: Tensor) -> list[Tensor]:
    shapes = {f"array {i}": shape_of(x) for i, x in enumerate(arrays)}
    return [broadcast_to(x, broadcast_shapes(**shapes)) for x in arrays]


@_on_tensors
def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    if axis is None:
        return joining.concat([shaping.flatten(x) for x in arrays])
    return joining.concat(arrays, axis)


def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    rows = moveaxis(x, axis, 0)
    return tuple(rows[row] for row in range(rows.shape[0]))


@_on_tensors
def repeat(x: Tensor, repeats: int | Tensor, /, *, axis: int | None = None) -> Tensor:
    return repeating.repeat_interleave(x, repeats, axis)


@_on_tensors
def tile(x: Tensor, repetitions: Sequence[DimLike], /) -> Tensor:
    x = reshape(x, [*[1] * (len(repetitions) - x.ndim), *x.shape])
    return repeating.tile(x, [*[1] * (x.ndim - len(repetitions)), *repetitions])


@_on_tensors
def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    return gathering.gather(x, indices, _only_axis(x, axis))


@_on_tensors
def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    return tuple(asarray(column) for column in selected(x if x.dtype is bool else x != 0))


@_on_tensors
def sort(
    x: Tensor, /, *, axis: int = -1, descending: _Flag = False, stable: _Flag = True
) -> Tensor:
    return ordering.sort(x, axis, ascending=not descending)


@_on_tensors
def argsort(
    x: Tensor, /, *, axis: int = -1, descending: _Flag = False, stable: _Flag = True
) -> Tensor:
    return ordering.argsort(x, not descending, axis=axis)
