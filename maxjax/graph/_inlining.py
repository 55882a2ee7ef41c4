"""Calls one graph from another, by recording its nodes again."""

from collections.abc import Sequence
from typing import Any

from maxjax._dispatch.nodes import Symbol
from maxjax._dispatch.recorder import Recorder, expand, unnamed_size
from maxjax._dispatch.storage import Handle, Storage
from maxjax._kit.shapes import as_size
from maxjax._kit.signature import map_sizes
from maxjax._types.dim import Dim, SymbolicDim, evaluate, names_in
from maxjax._types.tensor_type import BufferType, TensorType
from maxjax.errors import ArgumentError, UsageError
from maxjax.graph._recorder import GraphRecorder, spec_of
from maxjax.graph.graph import Graph
from maxjax.ops.stores import check_destination
from maxjax.tensor import Tensor


def inline(
    graph: Graph, arguments: Sequence[Any], prefix: str, recorder: Recorder, root: GraphRecorder
) -> list[Tensor]:
    source, outputs = graph._recorder, graph._finished_outputs()
    sizes = _match_inputs(graph, arguments)
    counts = {s: name for name, s in source.bindings.items() if isinstance(s, Symbol)}
    for name in counts.values():
        sizes[name] = Dim(unnamed_size() if name in recorder.bindings else name)

    def renamed(dim: Dim) -> Any:
        return as_size(evaluate(expand(dim, source.bindings), sizes))

    # Each piece of state: the caller's storage, and the subgraph's first and last symbols for it.
    states = list(
        zip([x._storage for x in arguments], graph._inputs, graph._final_states, strict=True)
    )
    for name, feed in source.feeds.items():
        storage = root.feed(name, _type_of(feed.symbol), feed.provide)
        states.append((storage, feed.symbol, feed.storage.value))
    values = {first: recorder.read(storage) for storage, first, _ in states}
    values.update(source.constants)
    for name, symbol in source.weights.items():
        values[symbol] = root.weight(prefix + name, _type_of(symbol))

    for node in source.nodes:
        statics, inputs = map_sizes((node.statics, tuple(node.inputs)), renamed)
        operands = [_tensor(values[x]) if isinstance(x, Symbol) else x for x in inputs]
        results = recorder.record(node.op, statics, operands, node.device)
        for old, new in zip(
            node.outputs, results if type(results) is list else [results], strict=True
        ):
            values[old] = new
            if old in counts:
                recorder.bind(sizes[counts[old]].name, new)
    for storage, first, last in states:
        if last is not first:
            recorder.write(storage, values[last])
    return [_tensor(values[symbol]) for symbol in outputs]


def _tensor(value: Any) -> Tensor:
    return Tensor._over(Storage(value))


def _type_of(symbol: Symbol) -> TensorType:
    return TensorType(symbol.dtype, symbol.shape, symbol.device)


def _match_inputs(graph: Graph, arguments: Sequence[Any]) -> dict[str, Any]:
    """Checks the arguments, and returns the caller's size for each of the subgraph's names."""
    types = graph._input_types
    if len(arguments) != len(types):
        raise ArgumentError(f"{graph.name!r} takes {len(types)} inputs, got {len(arguments)}.")
    sizes: dict[str, Any] = {}
    for position, (declared, argument) in enumerate(zip(types, arguments, strict=True)):
        if isinstance(declared, BufferType):
            check_destination(argument, f"input {position}")
        elif not isinstance(argument, Handle):
            raise UsageError(f"input {position} must be a tensor, got {type(argument).__name__}.")
        for dim, size in zip(declared.shape, argument._sizes, strict=False):
            if isinstance(dim, SymbolicDim):
                sizes.setdefault(dim.name, size)
    for position, (declared, argument) in enumerate(zip(types, arguments, strict=True)):
        given = TensorType(argument.dtype, argument._sizes, argument._device)
        is_bound = sizes.keys() >= set(names_in(declared.shape))
        shape = tuple(evaluate(dim, sizes) for dim in declared.shape) if is_bound else None
        if spec_of(given) != (shape, declared.dtype.dtype, declared.device):
            raise ArgumentError(
                f"input {position} of {graph.name!r} must be {declared}, got {given}."
            )
    return sizes
