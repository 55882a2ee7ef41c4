"""The checks on sizes that a caller declares. Like `_shapes`, they take symbolic sizes too."""

from collections.abc import Sequence
from typing import Any

from maxjax.errors import ShapeError
from maxjax.ops._shapes import at_most, is_static, show


def may_equal(lhs: Any, rhs: Any) -> bool:
    """Whether two sizes are equal, for a check that fails if not. Named dims pass."""
    return at_most(lhs, rhs) and at_most(rhs, lhs)


def with_size(shape: Sequence[Any], axis: int, size: Any) -> tuple[Any, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def rebind_advice(*sizes: Any) -> str:
    """Returns a line of advice for sizes that differ, if one of them is named."""
    if all(map(is_static, sizes)):
        return ""
    return "\nIf the named sizes always agree, say so with F.rebind."


def check_not_negative(**arguments: Any) -> None:
    """Checks arguments that are each a size or a tuple of sizes."""
    for name, given in arguments.items():
        sizes, shown = (given, show(given)) if isinstance(given, tuple) else ((given,), given)
        if not all(at_most(0, size) for size in sizes):
            raise ShapeError(f"{name} must not be negative, got {shown}.")


def check_broadcasts_to(target: Sequence[Any], **operands: Any) -> None:
    for name, x in operands.items():
        problem = f"{name} {show(x.shape)} does not broadcast to {show(target)}"
        if x.ndim > len(target):
            raise ShapeError(f"{problem}, which has fewer axes.")
        for size, wanted in zip(x.shape, target[len(target) - x.ndim :], strict=True):
            if size != 1 and size != wanted:
                raise ShapeError(
                    f"{problem}: {size} is neither 1 nor {wanted}.{rebind_advice(size, wanted)}"
                )
