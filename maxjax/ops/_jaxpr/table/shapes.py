"""Primitives that make arrays, or move their elements."""

import itertools
from collections.abc import Sequence

import numpy as np

from maxjax._kit.op import Spec
from maxjax._kit.shapes import is_static
from maxjax._kit.sizes import with_size
from maxjax._types.dim import Length
from maxjax.ops import creation, joining, placement, reordering, repeating
from maxjax.ops._jaxpr.building import Widths, cast, padded, sliced
from maxjax.ops._jaxpr.equations import Equation, entry
from maxjax.ops._jaxpr.terms import View, along, call, constant, reshape


@entry("broadcast_in_dim")
def _broadcast(
    equation: Equation, x: View, broadcast_dimensions: Sequence[int], **_: object
) -> View:
    return x.placed(broadcast_dimensions, equation.shape)


@entry("transpose")
def _transpose(equation: Equation, x: View, permutation: Sequence[int]) -> View:
    return x.picked(permutation)


@entry("squeeze")
def _squeeze(equation: Equation, x: View, **_: object) -> View:
    return reshape(x, equation.shape)


@entry("reshape")
def _reshape(equation: Equation, x: View, dimensions: Sequence[int] | None, **_: object) -> View:
    return reshape(x if dimensions is None else x.picked(dimensions), equation.shape)


@entry("iota")
def _iota(equation: Equation, dimension: int, **_: object) -> View:
    size, integer = equation.shape[dimension], np.dtype(np.int32)
    count = lambda: creation.arange(0, size, out_dim=size, dtype=integer)  # noqa: E731
    numbers = call(count, Spec((size,), integer))
    return cast(numbers, equation.dtype).placed([dimension], equation.shape)


@entry("dim_as_value")
def _dim_as_value(equation: Equation, dim: Length) -> View:
    if is_static(dim):
        return constant(dim, equation.dtype)
    return call(lambda: placement.constant(dim), equation.result)


@entry("concatenate")
def _concatenate(equation: Equation, *parts: View, dimension: int) -> View:
    return call(lambda *tensors: joining.concat(tensors, dimension), equation.result, *parts)


@entry("stack")
def _stack(equation: Equation, *parts: View, axis: int) -> View:
    return call(lambda *tensors: joining.stack(tensors, axis), equation.result, *parts)


@entry("split")
def _split(equation: Equation, x: View, sizes: Sequence[Length], axis: int) -> list[View]:
    corner, starts = [0] * len(x.shape), itertools.accumulate(sizes, initial=0)
    pairs = zip(starts, equation.results, strict=False)
    return [sliced(x, with_size(corner, axis, start), part.shape) for start, part in pairs]


@entry("unstack")
def _unstack(equation: Equation, x: View, axis: int) -> list[View]:
    corner, shape = [0] * len(x.shape), with_size(x.shape, axis, 1)
    rows = (sliced(x, with_size(corner, axis, i), shape) for i in range(len(equation.results)))
    return [reshape(row, equation.shape) for row in rows]


@entry("slice")
def _slice(
    equation: Equation,
    x: View,
    start_indices: Sequence[Length],
    strides: Sequence[int] | None,
    **_: object,
) -> View:
    return sliced(x, start_indices, equation.shape, strides)


@entry("pad")
def _pad(equation: Equation, x: View, value: View, padding_config: Sequence[Widths]) -> View:
    return padded(x, value, padding_config)


@entry("rev")
def _rev(equation: Equation, x: View, dimensions: Sequence[int]) -> View:
    axes = [axis for axis in dimensions if axis in x.varying]
    return along("rev", reordering.flip, x, axes, reduces=False) if axes else x


@entry("tile")
def _tile(equation: Equation, x: View, reps: Sequence[Length]) -> View:
    return call(repeating.tile, equation.result, x, repeats=reps)
