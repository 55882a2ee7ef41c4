"""The operators and methods that `Tensor` and `TensorValue` share. Each is a call to an op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

from maxjax._dispatch import host, mode
from maxjax._dispatch.handles import Handle
from maxjax._dispatch.storage import DTYPES, location
from maxjax._kit.roles import Axes
from maxjax._types.defaults import resolve_device
from maxjax._types.device import DeviceLike
from maxjax._types.dim import Dim
from maxjax._types.habits import explains_bad_calls
from maxjax._types.shape import Shape, ShapeLike, shape_from
from maxjax._types.tensor_type import TensorType, type_from
from maxjax.errors import UnsupportedError, UsageError
from maxjax.ops import (
    arithmetic,
    comparisons,
    logic,
    placement,
    products,
    reductions,
    rounding,
    shaping,
    slicing,
    statistics,
)


def _floor_of_quotient(lhs: Any, rhs: Any) -> Any:
    return rounding.floor(arithmetic.div(lhs, rhs))


def _is_operand(value: object) -> bool:
    is_known = isinstance(value, Handle | int | float | complex | Dim)
    return is_known or host.is_host_array(value) or hasattr(value, "__jax_array__")


class Operators(Handle):
    __slots__ = ()
    __array_priority__ = 1000  # so that `numpy_array + tensor` comes here

    def _apply(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Self:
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

    def cast(self, dtype: Any) -> Self:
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

    def __getitem__(self, index: Any) -> Self:
        return self._apply(slicing.slice_tensor, self, index)

    def __neg__(self) -> Self:
        return self._apply(arithmetic.negate, self)

    def __abs__(self) -> Self:
        return self._apply(arithmetic.abs, self)

    def __invert__(self) -> Self:
        return self._apply(logic.logical_not, self)

    def __round__(self, ndigits: None = None) -> Self:
        if ndigits is not None:
            raise UsageError(
                f"round takes no digits for a tensor, got {ndigits}.\n"
                f"For a number to show, use round(x.item(), {ndigits})."
            )
        return self._apply(rounding.round, self)

    def __pos__(self) -> Self:
        return self._apply(placement.constant, self)

    def __add__(self, other: Any) -> Self:
        return self._apply(arithmetic.add, self, other)

    def __radd__(self, other: Any) -> Self:
        return self._apply(arithmetic.add, other, self)

    def __sub__(self, other: Any) -> Self:
        return self._apply(arithmetic.sub, self, other)

    def __rsub__(self, other: Any) -> Self:
        return self._apply(arithmetic.sub, other, self)

    def __mul__(self, other: Any) -> Self:
        return self._apply(arithmetic.mul, self, other)

    def __rmul__(self, other: Any) -> Self:
        return self._apply(arithmetic.mul, other, self)

    def __truediv__(self, other: Any) -> Self:
        return self._apply(arithmetic.div, self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return self._apply(arithmetic.div, other, self)

    def __floordiv__(self, other: Any) -> Self:
        return self._apply(_floor_of_quotient, self, other)

    def __rfloordiv__(self, other: Any) -> Self:
        return self._apply(_floor_of_quotient, other, self)

    def __mod__(self, other: Any) -> Self:
        return self._apply(arithmetic.mod, self, other)

    def __rmod__(self, other: Any) -> Self:
        return self._apply(arithmetic.mod, other, self)

    def __pow__(self, other: Any) -> Self:
        return self._apply(arithmetic.pow, self, other)

    def __rpow__(self, other: Any) -> Self:
        return self._apply(arithmetic.pow, other, self)

    def __matmul__(self, other: Any) -> Self:
        return self._apply(products.matmul, self, other)

    def __rmatmul__(self, other: Any) -> Self:
        return self._apply(products.matmul, other, self)

    def __divmod__(self, other: Any) -> tuple[Self, Self]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Self, Self]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __and__(self, other: Any) -> Self:
        return self._apply(logic.logical_and, self, other)

    def __or__(self, other: Any) -> Self:
        return self._apply(logic.logical_or, self, other)

    def __xor__(self, other: Any) -> Self:
        return self._apply(logic.logical_xor, self, other)

    def __lt__(self, other: Any) -> Self:
        return self._apply(comparisons.less, self, other)

    def __le__(self, other: Any) -> Self:
        return self._apply(comparisons.less_equal, self, other)

    def __gt__(self, other: Any) -> Self:
        return self._apply(comparisons.greater, self, other)

    def __ge__(self, other: Any) -> Self:
        return self._apply(comparisons.greater_equal, self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __eq__(self, other: Any) -> Self:  # type: ignore[override]
        return self._apply(comparisons.equal, self, other) if _is_operand(other) else NotImplemented

    def __ne__(self, other: Any) -> Self:  # type: ignore[override]
        return (
            self._apply(comparisons.not_equal, self, other)
            if _is_operand(other)
            else NotImplemented
        )
