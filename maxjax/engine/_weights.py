"""Finds a graph's weights in a registry, and checks them."""

from collections.abc import Iterator, Mapping

import jax

from maxjax._checkpoints.stored import StoredTensor
from maxjax._dispatch import host
from maxjax._dispatch.constants import Constant
from maxjax._dispatch.handles import Handle, storage_of
from maxjax._dispatch.lazy import LazySymbol
from maxjax._dispatch.operands import as_weight
from maxjax._graph.cursor import as_stored, encoding_of
from maxjax._graph.graph import FrozenGraph
from maxjax._ir.program import Kind, Value
from maxjax._kit.op import Spec
from maxjax._kit.weights import cast_weight, check_encoding, check_present, check_weight
from maxjax._types.quantization import QuantizationEncoding


def find_weights(graph: FrozenGraph, registry: Mapping[str, object]) -> dict[Value, Constant]:
    declared = {name: value for value, kind, name in graph.program.inputs if kind is Kind.WEIGHT}
    unused = [str(name) for name in registry.keys() if name not in declared]  # noqa: SIM118
    check_present([x for x in declared if x not in registry], unused, " from weights_registry")
    given = {name: registry[name] for name in declared}
    for name, needed in _readings(graph, declared):
        check_encoding(name, encoding_of(given[name]), needed, "Build the graph for what it holds.")
    return {value: _checked(name, given[name], value) for name, value in declared.items()}


def _readings(
    graph: FrozenGraph, declared: Mapping[str, Value]
) -> Iterator[tuple[str, QuantizationEncoding]]:
    """Yields each encoding that a weight declares, or that an op which takes it is told."""
    yield from ((name, x) for name, x in graph.encodings.items() if name in declared)
    names = {value.id: name for name, value in declared.items()}
    for node in graph.program.nodes:
        operands = [names[x.id] for x in node.inputs if isinstance(x, Value) and x.id in names]
        for static in node.statics if operands else ():
            is_name = isinstance(static, str) and static.upper() in QuantizationEncoding.__members__
            if is_name or isinstance(static, QuantizationEncoding):
                yield from ((name, QuantizationEncoding(static)) for name in operands)


def _checked(name: str, given: object, declared: Value) -> Constant:
    if stored := as_stored(given):
        return Constant(_read(name, stored, declared))
    weight = as_weight(name, given)
    if not isinstance(weight, Handle):
        check_weight(name, weight, declared)
        return Constant(weight)
    storage = storage_of(weight)
    if not isinstance(storage.value, LazySymbol):
        storage.read()
    check_weight(name, storage.value, declared)
    constant = Constant(storage.snapshot())
    constant.tensors.add(storage)
    return constant


def _read(name: str, stored: StoredTensor, declared: Value) -> jax.Array:
    """Converts a checkpoint's tensor and places it at once, so that no two copies pile up."""
    dtype = declared.dtype if stored.converts_to(declared.dtype) else stored.dtype
    check_weight(name, Spec(stored.shape, dtype), declared)
    return host.upload(cast_weight(name, stored.read(), dtype), declared.device)
