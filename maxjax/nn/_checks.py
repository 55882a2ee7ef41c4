"""The checks that layers share."""

import operator
from collections.abc import Iterable
from typing import Any

from maxjax._dispatch.handles import shape_of
from maxjax._kit.roles import Ints
from maxjax._kit.shapes import is_tensor, show
from maxjax._types.dim import Length, limits_reached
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
    if not -len(shape) <= axis < len(shape) or size not in (
        shape[axis],
        limits_reached(shape[axis]),
    ):
        where = "the last axis" if axis == -1 else f"axis {axis}"
        raise ShapeError(
            f"{owner}: {where} of the input must match {argument}, {size}, got shape {show(shape)}."
        )


def conv_window(
    layer: object, axes: int, kernel_size: Ints, stride: Ints, padding: Ints, dilation: Ints
) -> list[tuple[int, ...]]:
    """Returns these options of a convolution, with an int for each axis, or each end of one."""

    def spread(argument: str, value: Ints, length: int = axes, least: int = 1) -> tuple[int, ...]:
        given = list(value) if isinstance(value, Iterable) else [value]
        if len(given) not in (1, axes, length):
            *fewer, most = map(str, sorted({1, axes, length}))
            allowed = f"{', '.join(fewer)} or {most} ints" if fewer else "one int"
            owner = type(layer).__name__
            raise ArgumentError(f"{owner}: {argument} must be {allowed}, got {value!r}.")
        repeats = range(length // len(given))
        return tuple(count(layer, argument, item, least) for item in given for _ in repeats)

    sizes = spread("kernel_size", kernel_size), spread("stride", stride)
    return [*sizes, spread("padding", padding, 2 * axes, 0), spread("dilation", dilation)]


def grouped(layer: object, num_groups: int, **channels: int) -> list[int]:
    """Returns `num_groups` and then some counts of channels as ints, if it divides each."""
    groups = count(layer, "num_groups", num_groups, least=1)
    sizes = [count(layer, argument, size) for argument, size in channels.items()]
    if any(size % groups for size in sizes):
        given = " and ".join(f"{argument}, {size}," for argument, size in channels.items())
        raise ArgumentError(f"{type(layer).__name__}: num_groups must divide {given} got {groups}.")
    return [groups, *sizes]
