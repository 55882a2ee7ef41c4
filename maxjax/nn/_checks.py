"""The checks that layers share."""

import operator
from typing import Any

from maxjax._dispatch.handles import shape_of
from maxjax._kit.shapes import is_tensor, show
from maxjax._types.dim import Length
from maxjax.errors import ArgumentError, ShapeError, UsageError


def count(layer: object, argument: str, value: Any, least: int = 0) -> int:
    """Returns a constructor's argument as an int."""
    owner = layer if isinstance(layer, str) else type(layer).__name__
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{owner}: {argument} must be an int, got {value!r}.") from None
    if number < least:
        raise ArgumentError(f"{owner}: {argument} must be {least} or more, got {number}.")
    return number


def check_axis_size(layer: object, x: object, axis: int, size: Length, argument: str) -> None:
    """Checks the axis of an input that a layer's `argument` gives the size of."""
    owner = type(layer).__name__
    if not is_tensor(x):
        raise UsageError(
            f"{owner}: the input must be a tensor or an array, got {type(x).__name__}."
        )
    shape = shape_of(x)
    if not -len(shape) <= axis < len(shape) or shape[axis] != size:
        where = "the last axis" if axis == -1 else f"axis {axis}"
        raise ShapeError(
            f"{owner}: {where} of the input must match {argument}, {size}, got shape {show(shape)}."
        )
