"""Resampling to another shape, one axis after another."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._dispatch.define import composite, op_with
from maxjax._kit.choices import check_member
from maxjax._kit.dtypes import allowed_dtype, at_least_float32, index_dtype, is_integer
from maxjax._kit.padding import is_padded, true_shape, true_size
from maxjax._kit.records import record
from maxjax._kit.roles import Operand, Sizes
from maxjax._kit.shapes import check_rank, is_static, rebind_advice, show
from maxjax._kit.sizes import check_not_negative, with_size
from maxjax._kit.traits import SIZED
from maxjax.errors import ArgumentError, DTypeError, ShapeError
from maxjax.ops._shared.sharding import partitioned, without

_COORDINATES = ("half pixel", "aligned corners", "asymmetric", "half pixel, or 0 for one output")
_HALF_PIXEL, _ALIGNED_CORNERS, _ASYMMETRIC, _HALF_PIXEL_1D = range(4)
_ROUNDINGS = ("half down", "half up", "floor", "ceiling")

_Values: TypeAlias = np.ndarray | Array


@record
class InterpolationMode(enum.Enum):
    """How `resize` finds a value between pixels."""

    NEAREST = "nearest"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"

    def __str__(self) -> str:
        return self.value


@composite
def resize(
    input: Operand,
    shape: Sizes,
    interpolation: InterpolationMode | str = InterpolationMode.BILINEAR,
) -> Array:
    """Resizes images, as `resize_nearest`, `resize_linear` or `resize_bicubic` does by default.

    Args:
        input: `[batch, channels, height, width]`. Unlike in a convolution, channels come first.
        shape: All four sizes of the result.
        interpolation: An `InterpolationMode` or its value.

    Example:
        >>> F.resize(jnp.array([[[[0.0, 4.0]]]]), [1, 1, 1, 4]).tolist()
        [[[[0.0, 1.0, 3.0, 4.0]]]]
    """
    return _resize(input, shape, check_member("interpolation", interpolation, InterpolationMode))


@op_with(axes=SIZED)
def _resize(input: Operand, shape: Sizes, interpolation: InterpolationMode) -> Array:
    check_rank(4, input=input)
    _check_sizes(input, shape, "shape")
    if interpolation is InterpolationMode.BICUBIC:
        return _bicubic(input, shape)
    if interpolation is InterpolationMode.BILINEAR:
        return _interpolated(input, shape, _HALF_PIXEL, _linear)
    return _resampled(input, true_shape(input), shape, _HALF_PIXEL, _nearest)


@op_with(axes=SIZED)
def resize_nearest(
    input: Operand, size: Sizes, coordinate_transform_mode: int = 0, round_mode: int = 0
) -> Array:
    """Resizes a tensor of any rank and dtype, by copying the nearest element.

    PyTorch's "nearest" is the modes 2 and 2, and its "nearest-exact" 0 and 1.

    Args:
        size: The whole shape of the result.
        coordinate_transform_mode: As in `resize_linear`.
        round_mode: 0 rounds a position to the nearest element, and halves down; 1 likewise, but
            halves up; 2 always rounds down, and 3 up.

    Example:
        >>> F.resize_nearest(jnp.array([1, 2]), [4]).tolist()
        [1, 1, 2, 2]
    """
    _check_sizes(input, size)
    _check_mode("coordinate_transform_mode", coordinate_transform_mode, _COORDINATES)
    _check_mode("round_mode", round_mode, _ROUNDINGS)
    pick = functools.partial(_nearest, rounding=round_mode)
    return _resampled(input, true_shape(input), size, coordinate_transform_mode, pick)


@op_with(axes=SIZED)
def resize_linear(
    input: Operand, size: Sizes, coordinate_transform_mode: int = 0, antialias: bool = False
) -> Array:
    """Resizes a tensor of any rank, by linear interpolation along each axis that changes.

    The result has the dtype of `input`: integers are rounded.

    Args:
        size: The whole shape of the result.
        coordinate_transform_mode: Where output i of m lies among n inputs. 0 is half pixel,
            `(i + 0.5) * n / m - 0.5`; 1 aligns the corners, `i * (n - 1) / (m - 1)`; 2 is
            asymmetric, `i * n / m`; 3 is as 0, but a single output lies at 0.
        antialias: Widen the filter by `n / m` along an axis that shrinks, as PyTorch does.

    Example:
        >>> F.resize_linear(jnp.array([0.0, 4.0]), [5], coordinate_transform_mode=1).tolist()
        [0.0, 1.0, 2.0, 3.0, 4.0]
    """
    _check_sizes(input, size)
    _check_mode("coordinate_transform_mode", coordinate_transform_mode, _COORDINATES)
    blend = _antialiased if antialias else _linear
    return _interpolated(input, size, coordinate_transform_mode, blend)


@op_with(axes=SIZED)
def resize_bicubic(input: Operand, size: Sizes) -> Array:
    """Resizes images by cubic interpolation, as PyTorch does without `align_corners`.

    The cubic has a = -0.75, where `jax.image.resize` has -0.5, and edges repeat. The result has
    the dtype of `input`: integers are rounded, and held within their range.

    Args:
        input: `[batch, channels, height, width]`.
        size: All four sizes of the result. The first two are those of `input`.

    Example:
        >>> F.resize_bicubic(jnp.array([[[[0.0, 256.0]]]]), [1, 1, 1, 4]).tolist()
        [[[[-27.0, 58.0, 198.0, 283.0]]]]
    """
    check_rank(4, input=input)
    _check_sizes(input, size)
    return _bicubic(input, size)


def _check_mode(argument: str, given: int, meanings: Sequence[str]) -> None:
    if given not in range(len(meanings)):
        listed = ", ".join(f"{mode} ({meaning})" for mode, meaning in enumerate(meanings))
        raise ArgumentError(f"{argument} must be one of {listed}, got {given}.")


def _check_sizes(input: Array, sizes: tuple[int, ...], argument: str = "size") -> None:
    if len(sizes) != input.ndim:
        raise ShapeError(
            f"{argument} must have a size for each of the {input.ndim} axes of input, "
            f"got {show(sizes)}."
        )
    check_not_negative(**{argument: sizes})
    if 0 in input.shape and 0 not in sizes:
        raise ShapeError(f"input is empty, so it has no values to fill {show(sizes)} with.")


class _Axis:
    """An axis that goes from `old` elements to `new`. Output i lies at `(step*i + first) / unit`.

    These are integers, so that a position on an element or halfway between two is exactly there.
    Known sizes are worked on by NumPy, whose integers have 64 bits whatever JAX's have.
    """

    def __init__(self, axis: int, old: int, new: int, coordinates: int) -> None:
        self.axis, self.bucket = axis, int(new) if is_padded(new) else new
        self.is_known = is_static(old) and is_static(new) and not is_padded(old, new)
        self.numpy = np if self.is_known else jnp
        dtype = np.int64 if self.is_known else index_dtype()
        self.old, self.new = n, m = [self.numpy.asarray(true_size(x), dtype) for x in (old, new)]
        self.step, self.first, self.unit = {
            _HALF_PIXEL: (2 * n, n - m, 2 * m),
            _ALIGNED_CORNERS: (n - 1, 0, m - 1 + (m == 1)),
            _ASYMMETRIC: (n, 0, m),
            _HALF_PIXEL_1D: (2 * n, (n - m) * (m > 1), 2 * m),
        }[coordinates]

    def positions(self) -> tuple[_Values, _Values]:
        """Returns the input at or before each output, and how many `unit`ths on that lies."""
        return divmod(self.step * self.numpy.arange(self.bucket) + self.first, self.unit)

    def take(self, x: Array, indices: _Values) -> Array:
        return jnp.take(x, indices.clip(0, self.old - 1), self.axis, mode="clip")

    def along(self, weights: _Values, x: Array) -> Array:
        """Shapes a vector to broadcast against `x`."""
        others = [axis for axis in range(x.ndim) if axis != self.axis]
        return lax.expand_dims(jnp.asarray(weights, x.real.dtype), others)

    def weighted(self, x: Array, weights: _Values) -> Array:
        """An element with no weight adds nothing, even if it is NaN or infinite."""
        factors = self.along(weights, x)
        return jnp.where(factors == 0, 0, x) * factors


_Resample: TypeAlias = Callable[[Array, _Axis], Array]


def _resampled(
    x: Array, shape: Sequence[int], sizes: Sequence[int], coordinates: int, resample: _Resample
) -> Array:
    if 0 in sizes:
        return jnp.zeros(sizes, x.dtype)
    changes = [new - old for old, new in zip(shape, sizes, strict=True)]
    axes = [axis for axis, change in enumerate(changes) if is_padded(change) or change != 0]

    def by_axes(x: Array) -> Array:
        for axis in axes:
            x = resample(x, _Axis(axis, shape[axis], sizes[axis], coordinates))
        return x

    return partitioned(without(x, axes), by_axes, x)


def _interpolated(input: Array, sizes: Sequence[int], coordinates: int, blend: _Resample) -> Array:
    shape, dtype = true_shape(input), input.dtype
    if dtype == jnp.bool_:
        raise DTypeError("input must hold numbers, got bool.\nF.resize_nearest takes a mask.")
    if not is_integer(dtype):
        return _resampled(at_least_float32(input), shape, sizes, coordinates, blend).astype(dtype)
    wide = input.astype(allowed_dtype(np.float64 if dtype.itemsize > 2 else np.float32))
    values, limits = _resampled(wide, shape, sizes, coordinates, blend), jnp.iinfo(dtype)
    return jnp.round(values).clip(float(limits.min), float(limits.max)).astype(dtype)


def _bicubic(input: Array, sizes: Sequence[int]) -> Array:
    if tuple(sizes[:2]) != input.shape[:2]:
        raise ShapeError(
            f"the batch and channels of input, {show(input.shape[:2])}, cannot change, "
            f"got {show(sizes)}.{rebind_advice(*sizes[:2], *input.shape[:2])}"
        )
    return _interpolated(input, sizes, _HALF_PIXEL, _cubic)


def _nearest(x: Array, axis: _Axis, rounding: int = 0) -> Array:
    before, beyond = axis.positions()
    goes_up = (2 * beyond > axis.unit, 2 * beyond >= axis.unit, False, beyond > 0)[rounding]
    return axis.take(x, before + goes_up)


def _linear(x: Array, axis: _Axis) -> Array:
    before, beyond = axis.positions()
    share = beyond / axis.unit * ((before >= 0) & (before < axis.old - 1))
    lower, upper = axis.take(x, before), axis.take(x, before + 1)
    return axis.weighted(lower, 1 - share) + axis.weighted(upper, share)


def _cubic(x: Array, axis: _Axis) -> Array:
    before, beyond = axis.positions()
    t, a = beyond / axis.unit, -0.75
    inner = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, 1 - t)]
    weights = a * t * (1 - t) ** 2, *inner, a * (1 - t) * t**2
    terms = (axis.weighted(axis.take(x, before + i), w) for i, w in enumerate(weights, -1))
    return functools.reduce(jnp.add, terms)


def _antialiased(x: Array, axis: _Axis) -> Array:
    if axis.is_known:
        return _shrunk(x, axis) if axis.new < axis.old else _linear(x, axis)
    return jnp.where(axis.new < axis.old, _shrunk(x, axis), _linear(x, axis))


def _shrunk(x: Array, axis: _Axis) -> Array:
    """An output may read any number of inputs, but each input goes to two outputs at most."""
    inputs = axis.numpy.arange(x.shape[axis.axis])
    offsets = inputs * axis.unit - axis.first
    before = (offsets // axis.step.clip(1)).clip(0, axis.new - 1)
    sums = jnp.zeros(with_size(x.shape, axis.axis, axis.bucket), x.dtype)
    totals = jnp.zeros(axis.bucket, x.real.dtype)
    for outputs in (before, before + 1):
        distances = abs(offsets - outputs * axis.step) / axis.unit * (axis.new / axis.old)
        weights = (1 - distances).clip(0) * (inputs < axis.old)
        at = (slice(None),) * axis.axis + (outputs,)
        sums = sums.at[at].add(axis.weighted(x, weights), mode="drop")
        totals = totals.at[outputs].add(jnp.asarray(weights, totals.dtype), mode="drop")
    return sums / axis.along(jnp.where(totals == 0, 1, totals), x)
