"""The ops that `F` lacks, or has with another signature."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from maxjax import functional as F
from maxjax._dispatch import mode
from maxjax._dispatch.define import named_in_errors
from maxjax._graph.graph import Graph, frozen
from maxjax._graph.inlining import inline
from maxjax._graph.recorder import current_graph_recorder
from maxjax._graph.value import BufferValue, TensorValue, as_value, on_values
from maxjax._kit.roles import Axes
from maxjax._types.arrays import TensorLike
from maxjax._types.dim import DimLike
from maxjax._types.tensor_type import BufferType, check_type
from maxjax.errors import ArgumentError, UsageError
from maxjax.graph.shape import Shape, ShapeLike
from maxjax.tensor import Tensor


def buffer_create(type: BufferType) -> BufferValue:
    """Returns a new buffer of zeros, which lasts for one run."""
    return BufferValue(Tensor.zeros_like(check_type(type, "type")))


def buffer_load(x: BufferValue) -> TensorValue:
    """Returns the present contents of a buffer. Later stores do not change them."""
    return BufferValue(x)[...]


@named_in_errors
def call(graph: Graph, *args: Any, prefix: str = "") -> list[TensorValue]:
    """Runs a subgraph on values of the current graph, and returns its outputs.

    Args:
        prefix: Goes before the names of the subgraph's weights.
    """
    root, recorder = current_graph_recorder("ops.call"), mode.current_recorder()
    assert recorder is not None
    if not isinstance(graph, Graph):
        raise UsageError(f"graph must be a Graph, got {type(graph).__name__}.")
    return as_value(inline(frozen(graph), args, prefix, recorder, root))


def shape_to_tensor(shape: ShapeLike) -> TensorValue:
    """Returns the sizes of a shape as an int64 vector on the CPU."""
    return TensorValue(Shape(shape))


def split(x: TensorLike, split_sizes: Sequence[DimLike], axis: int = 0) -> list[TensorValue]:
    """Splits `x` along an axis into parts of the given sizes."""
    return on_values(F.split)(x, split_sizes, axis)


def _extreme(op: Callable[..., Any], x: object, y: object, axis: Axes, keepdims: bool) -> Any:
    if y is not None and axis is not None:
        raise ArgumentError(f"{op.__name__}: give either y or axis, not both.")
    return on_values(op)(x, y, -1 if axis is None else axis, keepdims=keepdims)


def max(
    x: TensorLike, y: TensorLike | None = None, /, axis: Axes = None, *, keepdims: bool = True
) -> TensorValue:
    """Returns the larger of `x` and `y`, or the largest of `x` along an axis: the last, if None."""
    return _extreme(F.max, x, y, axis, keepdims)


def min(
    x: TensorLike, y: TensorLike | None = None, /, axis: Axes = None, *, keepdims: bool = True
) -> TensorValue:
    """Returns the smaller of `x` and `y`, or the least of `x` along an axis: the last, if None."""
    return _extreme(F.min, x, y, axis, keepdims)


def while_loop(
    initial_values: TensorLike | Iterable[TensorLike],
    predicate: Callable[..., object],
    body: Callable[..., object],
) -> list[TensorValue]:
    """As `F.while_loop`; the functions are given `TensorValue`s."""

    def given_values(function: Callable[..., object]) -> Callable[..., object]:
        return lambda *values: function(*map(as_value, values))

    return on_values(F.while_loop)(initial_values, given_values(predicate), given_values(body))
