"""Limits that are each optional."""

from maxjax._graph.value import TensorValue
from maxjax._types.arrays import TensorLike
from maxjax.graph import ops
from maxjax.graph.nn._parts import as_input

__all__ = ["clamp"]


def clamp(
    x: TensorLike, min: TensorLike | None = None, max: TensorLike | None = None
) -> TensorValue:
    """Returns `x` raised to `min`, and then lowered to `max`."""
    raised = as_input(x) if min is None else ops.max(x, min)
    return raised if max is None else ops.min(raised, max)
