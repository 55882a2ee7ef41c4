"""Primitives that take their positions from arrays. `positions.py` has their ops."""

from collections.abc import Sequence

import numpy as np
from jax import lax

from maxjax._dispatch.define import call_op
from maxjax._kit.op import Spec
from maxjax._types.dim import Length
from maxjax.ops import joining
from maxjax.ops._jaxpr.equations import Equation, entry
from maxjax.ops._jaxpr.positions import GATHER, SCATTER
from maxjax.ops._jaxpr.terms import Unsupported, View, call, constant

_COMBINATIONS = ("add", "sub", "mul", "min", "max")


@entry("gather")
def _gather(
    equation: Equation,
    x: View,
    indices: View,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[Length],
    mode: lax.GatherScatterMode,
    fill_value: object = None,
    **_: object,
) -> View:
    fills = mode == lax.GatherScatterMode.FILL_OR_DROP
    if mode == lax.GatherScatterMode.ONE_HOT or (fills and fill_value is None):
        raise Unsupported
    fill = np.asarray(fill_value).astype(x.dtype) if fills else None
    is_trusted = mode == lax.GatherScatterMode.PROMISE_IN_BOUNDS
    options = fill, tuple(dimension_numbers), slice_sizes, is_trusted
    return call(lambda *tensors: call_op(GATHER, *tensors, *options), equation.result, x, indices)


@entry("scatter", *(f"scatter-{name}" for name in _COMBINATIONS))
def _scatter(
    equation: Equation,
    x: View,
    indices: View,
    updates: View,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    update_jaxpr: object = None,
    unique_indices: bool = False,
    **_: object,
) -> View:
    how = equation.name.partition("-")[2] or "set"
    if how == "set" and update_jaxpr is not None:
        raise Unsupported
    options = tuple(dimension_numbers), how, mode == lax.GatherScatterMode.CLIP, unique_indices
    record = lambda *tensors: call_op(SCATTER, *tensors, *options)  # noqa: E731
    return call(record, equation.result, x, indices, updates)


def _corner(starts: Sequence[View]) -> View:
    if not starts:
        return constant(np.zeros(0, np.int32))
    result = Spec((len(starts),), starts[0].dtype)
    return call(lambda *tensors: joining.stack(tensors), result, *starts)


@entry("dynamic_slice")
def _dynamic_slice(
    equation: Equation, x: View, *starts: View, slice_sizes: Sequence[Length]
) -> View:
    axes = tuple(range(len(starts)))
    numbers, mode = lax.GatherDimensionNumbers(axes, (), axes), lax.GatherScatterMode.CLIP
    corner = _corner(starts)
    return _gather(
        equation, x, corner, dimension_numbers=numbers, slice_sizes=slice_sizes, mode=mode
    )


@entry("dynamic_update_slice")
def _dynamic_update_slice(equation: Equation, x: View, update: View, *starts: View) -> View:
    axes = tuple(range(len(starts)))
    numbers, mode = lax.ScatterDimensionNumbers(axes, (), axes), lax.GatherScatterMode.CLIP
    operands = x, _corner(starts), update
    return _scatter(equation, *operands, dimension_numbers=numbers, mode=mode, unique_indices=True)
