"""Calls one graph from another, by recording its program again."""

from collections.abc import Sequence

from maxjax._dispatch.calls import Symbol
from maxjax._dispatch.handles import Handle, device_of, new_tensor, shape_of, storage_of
from maxjax._dispatch.operands import Converted
from maxjax._dispatch.recorder import Recorder, unnamed_size
from maxjax._dispatch.storage import Storage
from maxjax._graph.graph import FrozenGraph
from maxjax._graph.recorder import GraphRecorder
from maxjax._ir.origins import moved
from maxjax._ir.program import Kind, Literal, Use, Value
from maxjax._kit.body import as_list
from maxjax._kit.op import spec_of
from maxjax._kit.shapes import as_size
from maxjax._kit.signature import map_sizes
from maxjax._types.dim import Dim, Length, SymbolicDim, evaluate, names_in
from maxjax._types.tensor_type import BufferType, TensorType
from maxjax.errors import ArgumentError, UsageError
from maxjax.ops.stores import check_destination


def inline(
    graph: FrozenGraph, args: Sequence[Handle], prefix: str, recorder: Recorder, root: GraphRecorder
) -> list[Handle]:
    program, sizes = graph.program, _match_inputs(graph, args)
    counts = {}
    for name, value in program.counts:
        counts[value.id] = unnamed_size() if name in recorder.bindings else name
        sizes[name] = Dim(counts[value.id])

    given = iter(map(storage_of, args))
    storages: dict[int, Storage] = {}
    for value, kind, name in program.inputs:
        if kind is Kind.WEIGHT:
            encoding = graph.encodings.get(name)
            if name.startswith(graph.weight_prefix):
                name = prefix + name.removeprefix(graph.weight_prefix)
            storages[value.id] = Storage(root.weight(name, value.type, encoding))
        elif kind is Kind.CONSTANT:
            storages[value.id] = Storage(root.capture(graph.constants[value], value.device))
        else:
            is_state = kind is Kind.RANDOM_STATE
            storages[value.id] = root.random_state(value.device) if is_state else next(given)
    symbols: dict[int, Symbol] = {id: recorder.read(x) for id, x in storages.items()}  # type: ignore

    def operand(x: Use) -> Converted:
        if isinstance(x, Value):
            return new_tensor(Storage(symbols[x.id]))
        return x.evaluate() if isinstance(x, Literal) else x

    for node in map_sizes(program.nodes, lambda dim: as_size(evaluate(dim, sizes))):
        operands = list(map(operand, node.inputs))
        origin = moved(node.origin, graph.weight_prefix, prefix)
        results = recorder.record(node.op, node.statics, operands, node.device, origin)
        for value, symbol in zip(node.outputs, as_list(results), strict=True):
            symbols[value.id] = symbol
            if value.id in counts:
                recorder.bind(counts[value.id], symbol)
    for first, last in program.stores:
        recorder.write(storages[first.id], symbols[last.id])
    return [new_tensor(Storage(symbols[value.id])) for value in program.outputs]


def _match_inputs(graph: FrozenGraph, arguments: Sequence[Handle]) -> dict[str, Length]:
    """Checks the arguments, and returns the caller's size for each of the subgraph's names."""
    types = graph.input_types
    if len(arguments) != len(types):
        raise ArgumentError(f"{graph.name!r} takes {len(types)} inputs, got {len(arguments)}.")
    sizes: dict[str, Length] = {}
    for position, (declared, argument) in enumerate(zip(types, arguments, strict=True)):
        if isinstance(declared, BufferType):
            check_destination(argument, f"input {position}")
        elif not isinstance(argument, Handle):
            raise UsageError(f"input {position} must be a tensor, got {type(argument).__name__}.")
        for dim, size in zip(declared.shape, shape_of(argument), strict=False):
            if isinstance(dim, SymbolicDim):
                sizes.setdefault(dim.name, size)
    for position, (declared, argument) in enumerate(zip(types, arguments, strict=True)):
        given = TensorType(argument.dtype, shape_of(argument), device_of(argument))
        is_bound = sizes.keys() >= set(names_in(declared.shape))
        shape = tuple(evaluate(dim, sizes) for dim in declared.shape) if is_bound else None
        if spec_of(given) != (shape, declared.dtype.dtype, declared.device):
            raise ArgumentError(
                f"input {position} of {graph.name!r} must be {declared}, got {given}."
            )
    return sizes
