"""The checks on axes and sizes that ops share.

A size is an int, or symbolic: one of JAX's dims in an op's body, and a `Dim` in a shape rule or
a composite. These functions take all three.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard

import jax
import numpy as np

from maxjax._kit.padding import true_shapes
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Dim, Length, StaticDim
from maxjax.errors import ArgumentError, OutOfRangeError, ShapeError


def show(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def is_static(size: object) -> TypeGuard[int]:
    return isinstance(size, int | np.integer)


def is_tensor(value: object) -> bool:
    """Whether a composite's argument is a tensor or array, as opposed to a number or a list."""
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.generic)


def holds_tracer(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, jax.core.Tracer) for item in items)


def as_size(value: Any) -> Length:
    """Turns a caller's int, name or dim into an int where it is static."""
    if type(value) is int or jax.export.is_symbolic_dim(value):
        return value  # type: ignore[return-value]  # JAX's dims stand in for ints
    dim = Dim(value)
    return int(dim) if isinstance(dim, StaticDim) else dim


class UndecidedSize(Exception):
    """`at_most` met dims of JAX's that it cannot order. An exporter can assume it and retry."""

    def __init__(self, small: Length, large: Length) -> None:
        super().__init__(f"cannot tell whether {small} <= {large}")
        self.small, self.large = small, large


def at_most(small: Length, large: Length) -> bool:
    """Whether `small <= large`, for a check that fails if not.

    Named dims pass: the check runs again on real sizes when the graph does. In a padded program
    every size passes, since it runs only at true sizes that its ops' rules have accepted.
    """
    if true_shapes.get() is not None:
        return True
    if isinstance(small, Dim) or isinstance(large, Dim):
        slack = as_size(large - small)
        return not is_static(slack) or slack >= 0
    try:
        return bool(small <= large)
    except jax.errors.InconclusiveDimensionOperation:
        raise UndecidedSize(small, large) from None


def check_axis(axis: object, rank: int, argument: str = "axis") -> int:
    """Returns an axis counted from the front."""
    if not is_static(axis):
        raise ArgumentError(f"{argument} must be one int, got {axis!r}.")
    if not -rank <= axis < rank:
        valid = f"[{-rank}, {rank - 1}]" if rank else "empty: a rank-0 tensor has no axes"
        raise OutOfRangeError(f"{argument} {axis} is out of range, which is {valid}.")
    return axis % rank


def check_axes(axes: int | Sequence[int], rank: int, argument: str = "axis") -> tuple[int, ...]:
    """Returns one or more distinct axes counted from the front, in the order given."""
    given = axes if isinstance(axes, Sequence) else (axes,)
    checked = tuple(check_axis(axis, rank, argument) for axis in given)
    if len(set(checked)) < len(checked):
        raise ArgumentError(f"{argument} {show(given)} repeats an axis.")
    return checked


def check_rank(rank: int, **operands: Shaped) -> None:
    for name, x in operands.items():
        if len(x.shape) != rank:
            raise ShapeError(f"{name} must have rank {rank}, got shape {show(x.shape)}.")


def check_min_rank(rank: int, **operands: Shaped) -> None:
    for name, x in operands.items():
        if len(x.shape) < rank:
            raise ShapeError(f"{name} must have rank {rank} or more, got shape {show(x.shape)}.")


def rebind_advice(*sizes: object) -> str:
    """Returns a line of advice for sizes that differ, if one of them is named."""
    if all(map(is_static, sizes)):
        return ""
    return "\nIf the named sizes always agree, say so with F.rebind."


def broadcast_shapes(**shapes: Sequence[Length]) -> tuple[Length, ...]:
    """Returns the shape that all broadcast to. A named dim matches only itself and 1."""
    result: list[Length] = [1] * max(map(len, shapes.values()))
    for shape in shapes.values():
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                listed = " and ".join(f"{name} {show(s)}" for name, s in shapes.items())
                raise ShapeError(
                    f"{listed} do not broadcast: {result[axis]} is not {size}."
                    + rebind_advice(result[axis], size)
                )
    return tuple(result)
