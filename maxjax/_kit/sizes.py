"""The checks on sizes that a caller declares. Like `shapes`, they take symbolic sizes too."""

import functools
from collections.abc import Sequence
from typing import TypeVar

from maxjax._kit.shapes import at_most, check_axis, rebind_advice, show
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Length
from maxjax.errors import ArgumentError, ShapeError

_Size = TypeVar("_Size", bound=Length)


def may_equal(lhs: Length, rhs: Length) -> bool:
    """Whether two sizes are equal, for a check that fails if not. Named dims pass."""
    return at_most(lhs, rhs) and at_most(rhs, lhs)


def with_size(shape: Sequence[_Size], axis: int, size: _Size) -> tuple[_Size, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def check_at_least(minimum: int, **arguments: Length | Sequence[Length]) -> None:
    """Checks arguments that are each a size, a count or a tuple of them."""
    for name, given in arguments.items():
        sizes, shown = (given, show(given)) if isinstance(given, tuple) else ((given,), given)
        if any(isinstance(size, tuple) for size in sizes):
            raise ArgumentError(f"{name} must be a flat sequence of ints, got {shown}.")
        if not all(at_most(minimum, size) for size in sizes):
            needed = f"be at least {minimum}" if minimum else "not be negative"
            raise ShapeError(f"{name} must {needed}, got {shown}.")


check_not_negative = functools.partial(check_at_least, 0)


def check_alike(argument: str, parts: Sequence[Shaped], free_axis: int | None = None) -> None:
    """Checks for one or more tensors whose shapes differ at most along `free_axis`."""
    if not parts:
        raise ArgumentError(f"{argument} must hold at least one tensor.")
    first = parts[0].shape
    free = None if free_axis is None else check_axis(free_axis, len(first))
    for index, part in enumerate(parts):
        pairs = enumerate(zip(first, part.shape, strict=False))
        unequal = [size for axis, (a, b) in pairs if axis != free and a != b for size in (a, b)]
        if unequal or len(part.shape) != len(first):
            apart = "" if free is None else f" apart from axis {free}"
            raise ShapeError(
                f"{argument} must have one shape{apart}, but item 0 is {show(first)} "
                f"and item {index} is {show(part.shape)}.{rebind_advice(*unequal)}"
            )


def check_broadcasts_to(target: Sequence[Length], **operands: Shaped) -> None:
    for name, x in operands.items():
        problem = f"{name} {show(x.shape)} does not broadcast to {show(target)}"
        if len(x.shape) > len(target):
            raise ShapeError(f"{problem}, which has fewer axes.")
        for size, wanted in zip(x.shape, target[len(target) - len(x.shape) :], strict=True):
            if size != 1 and size != wanted:
                raise ShapeError(
                    f"{problem}: {size} is neither 1 nor {wanted}.{rebind_advice(size, wanted)}"
                )
