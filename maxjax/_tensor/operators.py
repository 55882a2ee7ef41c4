"""The operators and methods that `Tensor` and `TensorValue` share. Each is a call to an op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Self, TypeVar

from maxjax._dispatch import host, mode
from maxjax._dispatch.handles import Handle
from maxjax._dispatch.storage import DTYPES, location
from maxjax._kit.roles import Axes
from maxjax._tensor import array_api
from maxjax._types.arrays import TensorLike
from maxjax._types.defaults import resolve_device
from maxjax._types.device import DeviceLike
from maxjax._types.dim import Dim
from maxjax._types.habits import explains_bad_calls
from maxjax._types.shape import Shape, ShapeLike, shape_from
from maxjax._types.tensor_type import TensorType, type_from
from maxjax.dtype import DTypeLike
from maxjax.errors import ArgumentError, UnsupportedError, UsageError
from maxjax.ops import (
    arithmetic,
    comparisons,
    indexing,
    logic,
    placement,
    products,
    reductions,
    rounding,
    shaping,
    statistics,
)

_V = TypeVar("_V", bound="Operators")


def _floor_of_quotient(lhs: object, rhs: object) -> Handle:
    return rounding.floor(arithmetic.div(lhs, rhs))


def _binary(op: Callable[..., object]) -> Callable[[_V, TensorLike], _V]:
    return lambda self, other: self._apply(op, self, other)


def _reflected(op: Callable[..., object]) -> Callable[[_V, TensorLike], _V]:
    return lambda self, other: self._apply(op, other, self)


def _unary(op: Callable[..., object]) -> Callable[[_V], _V]:
    return lambda self: self._apply(op, self)


def _is_operand(value: object) -> bool:
    is_known = isinstance(value, Handle | int | float | complex | Dim)
    return is_known or host.is_host_array(value) or hasattr(value, "__jax_array__")


class Operators(Handle):
    __slots__ = ()
    __array_priority__ = 1000  # so that `numpy_array + tensor` comes here

    def _apply(self, op: Callable[..., object], *args: object, **kwargs: object) -> Self:
        """Calls an op, and returns its result as this kind of value."""
        return mode.giving_tensors(op, *args, **kwargs)

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return shape_from(self._sizes)

    @property
    def type(self) -> TensorType:
        """The dtype, shape and device."""
        value = self._described
        return type_from(DTYPES[value.dtype], value.shape, location(value) or resolve_device())

    @property
    def T(self) -> Self:
        """The tensor with its last two axes swapped."""
        return self._apply(shaping.transpose, self, -1, -2)

    @explains_bad_calls
    def reshape(self, shape: ShapeLike, *, order: str = "C") -> Self:
        """As `F.reshape`. `order` is there for `jnp.reshape`, and must be "C"."""
        if order != "C":
            raise UnsupportedError(f"order must be 'C', got {order!r}.\nPermute the axes first.")
        return self._apply(shaping.reshape, self, shape)

    @explains_bad_calls
    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        """As `F.flatten`."""
        return self._apply(shaping.flatten, self, start_dim, end_dim)

    @explains_bad_calls
    def squeeze(self, axis: int) -> Self:
        """As `F.squeeze`."""
        return self._apply(shaping.squeeze, self, axis)

    @explains_bad_calls
    def unsqueeze(self, axis: int) -> Self:
        """As `F.unsqueeze`."""
        return self._apply(shaping.unsqueeze, self, axis)

    @explains_bad_calls
    def permute(self, dims: Sequence[int]) -> Self:
        """As `F.permute`."""
        return self._apply(shaping.permute, self, dims)

    @explains_bad_calls
    def broadcast_to(self, shape: ShapeLike) -> Self:
        """As `F.broadcast_to`."""
        return self._apply(shaping.broadcast_to, self, shape)

    def rebind(self, shape: ShapeLike, message: str = "") -> Self:
        """As `F.rebind`."""
        return self._apply(shaping.rebind, self, shape, message)

    def cast(self, dtype: DTypeLike) -> Self:
        """As `F.cast`."""
        return self._apply(rounding.cast, self, dtype)

    @explains_bad_calls
    def to(self, device: DeviceLike) -> Self:
        """As `F.transfer_to`."""
        return self._apply(placement.transfer_to, self, device)

    @explains_bad_calls
    def sum(self, axis: Axes = -1, *, keepdims: bool = True) -> Self:
        """As `F.sum`."""
        return self._apply(reductions.sum, self, axis=axis, keepdims=keepdims)

    @explains_bad_calls
    def prod(self, axis: Axes = -1, *, keepdims: bool = True) -> Self:
        """As `F.prod`."""
        return self._apply(reductions.prod, self, axis=axis, keepdims=keepdims)

    @explains_bad_calls
    def mean(self, axis: Axes = -1, *, keepdims: bool = True) -> Self:
        """As `F.mean`."""
        return self._apply(reductions.mean, self, axis=axis, keepdims=keepdims)

    @explains_bad_calls
    def max(self, axis: Axes = -1, *, keepdims: bool = True) -> Self:
        """As `F.max`."""
        return self._apply(reductions.max, self, axis=axis, keepdims=keepdims)

    @explains_bad_calls
    def min(self, axis: Axes = -1, *, keepdims: bool = True) -> Self:
        """As `F.min`."""
        return self._apply(reductions.min, self, axis=axis, keepdims=keepdims)

    @explains_bad_calls
    def argmax(self, axis: Axes = -1, *, keepdims: bool = True) -> Self:
        """As `F.argmax`."""
        return self._apply(reductions.argmax, self, axis=axis, keepdims=keepdims)

    @explains_bad_calls
    def argmin(self, axis: Axes = -1, *, keepdims: bool = True) -> Self:
        """As `F.argmin`."""
        return self._apply(reductions.argmin, self, axis=axis, keepdims=keepdims)

    @explains_bad_calls
    def var(self, axis: Axes = -1, *, keepdims: bool = True) -> Self:
        """As `F.var`."""
        return self._apply(statistics.var, self, axis=axis, keepdims=keepdims)

    @explains_bad_calls
    def stdev(self, axis: Axes = -1, *, keepdims: bool = True) -> Self:
        """As `F.std`."""
        return self._apply(statistics.std, self, axis=axis, keepdims=keepdims)

    def __getitem__(self, index: object) -> Self:
        return self._apply(indexing.read, self, index)

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        """Returns the functions of the array API standard that `F` has."""
        if api_version not in (None, *array_api.VERSIONS):
            raise ArgumentError(
                f"api_version must be one of {', '.join(array_api.VERSIONS)}, got {api_version!r}."
            )
        return array_api

    def __round__(self, ndigits: None = None) -> Self:
        if ndigits is not None:
            raise UsageError(
                f"round takes no digits for a tensor, got {ndigits}.\n"
                f"For a number to show, use round(x.item(), {ndigits})."
            )
        return self._apply(rounding.round, self)

    __neg__, __pos__ = _unary(arithmetic.negate), _unary(placement.constant)
    __abs__, __invert__ = _unary(arithmetic.abs), _unary(logic.logical_not)

    __add__, __radd__ = _binary(arithmetic.add), _reflected(arithmetic.add)
    __sub__, __rsub__ = _binary(arithmetic.sub), _reflected(arithmetic.sub)
    __mul__, __rmul__ = _binary(arithmetic.mul), _reflected(arithmetic.mul)
    __truediv__, __rtruediv__ = _binary(arithmetic.div), _reflected(arithmetic.div)
    __floordiv__, __rfloordiv__ = _binary(_floor_of_quotient), _reflected(_floor_of_quotient)
    __mod__, __rmod__ = _binary(arithmetic.mod), _reflected(arithmetic.mod)
    __pow__, __rpow__ = _binary(arithmetic.pow), _reflected(arithmetic.pow)
    __matmul__, __rmatmul__ = _binary(products.matmul), _reflected(products.matmul)

    __and__ = __rand__ = _binary(logic.logical_and)
    __or__ = __ror__ = _binary(logic.logical_or)
    __xor__ = __rxor__ = _binary(logic.logical_xor)

    __lt__, __le__ = _binary(comparisons.less), _binary(comparisons.less_equal)
    __gt__, __ge__ = _binary(comparisons.greater), _binary(comparisons.greater_equal)

    def __divmod__(self, other: TensorLike) -> tuple[Self, Self]:
        return self // other, self % other

    def __rdivmod__(self, other: TensorLike) -> tuple[Self, Self]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __eq__(self, other: object) -> Self:  # type: ignore[override]
        return self._apply(comparisons.equal, self, other) if _is_operand(other) else NotImplemented

    def __ne__(self, other: object) -> Self:  # type: ignore[override]
        if not _is_operand(other):
            return NotImplemented
        return self._apply(comparisons.not_equal, self, other)


# Python's errors and the pickle of a bound method go by a function's own name.
for _name, _method in vars(Operators).items():
    if getattr(_method, "__name__", None) == "<lambda>":
        _method.__name__, _method.__qualname__ = _name, f"Operators.{_name}"
