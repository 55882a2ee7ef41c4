"""Lets one compiled program serve every size of some named dims, up to the room that it has."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import jax
from jax import Array, lax

from maxjax._ir.building import Builder, rewrite
from maxjax._ir.program import Kind, Node, Program, Value
from maxjax._kit.body import Result, as_list
from maxjax._kit.op import Op, Spec
from maxjax._kit.packed import Packed, Stored
from maxjax._kit.padding import extent, fit, known_as, true_shapes
from maxjax._kit.roles import Exacts
from maxjax._kit.signature import MapsSizes, dims_in, map_sizes, signature_of
from maxjax._kit.traits import Sized
from maxjax._types.arrays import Shaped
from maxjax._types.defaults import setting
from maxjax._types.dim import Dim, Length, evaluate, names_in
from maxjax.errors import MaxjaxError


def exact_dims(program: Program) -> dict[str, str]:
    """Returns the names that cannot be padded, each with the first reason."""
    reasons = dict.fromkeys(
        names_in(dims_in(tuple(program.values_of(Kind.BUFFER)))),
        "it is a size of a buffer, which is updated in place",
    )
    for node in program.walk():
        for name in names_in(dims_in(node.op.axes.exact_parts(node.arguments))):
            reasons.setdefault(name, f"{node.op.name} at {node.origin} needs its true size")
        for dim in dims_in(node.outputs):
            for name in _falls_with(dim):
                reason = f"the size {dim}, of {node.op.name} at {node.origin}, falls as it grows"
                reasons.setdefault(name, reason)
    return reasons


@functools.lru_cache(maxsize=1024)
def _falls_with(dim: Dim) -> list[str]:
    """Probes a size. `Demands` makes sure of each case, so a miss here costs only a compile."""
    names = names_in([dim])

    def falls(name: str) -> bool:
        try:
            sizes = [evaluate(dim, dict.fromkeys(names, 24) | {name: n}) for n in range(1, 200)]
        except ZeroDivisionError:
            return True
        return sizes != sorted(sizes)

    return list(filter(falls, names))


def pad(program: Program, names: Collection[str]) -> Program:
    """Tells each op that has to mind a tail along these dims the true shapes of its operands."""

    def rule(builder: Builder, node: Node) -> Sequence[Value] | None:
        if not isinstance(node.op.axes, Sized) or not set(names) & set(node.names):
            return None
        statics = len(node.inputs), _Original(_without_ids(node))
        return builder.keep(dataclasses.replace(node, op=_padded(node.op), statics=statics))

    return rewrite(program, rule)


def _without_ids(node: Node) -> Node:
    """Lets the nodes that do the same work compare equal."""
    inputs = tuple(x._replace(id=0) if type(x) is Value else x for x in node.inputs)
    outputs = tuple(x._replace(id=0) for x in node.outputs)
    return dataclasses.replace(node, inputs=inputs, outputs=outputs)


def with_room(program: Program, sizes: Mapping[str, int], padded: Collection[str]) -> Program:
    """Gives the dims their sizes. Those of the `padded` names are rooms, and become `Extent`s."""
    unknown = {name: Dim(name) if name in padded else size for name, size in sizes.items()}
    return map_sizes(
        program, functools.cache(lambda dim: extent(evaluate(dim, sizes), evaluate(dim, unknown)))
    )


@dataclass(frozen=True)
class _Original:
    node: Node

    def map_sizes(self, convert: MapsSizes) -> "_Original":
        return _Original(convert(self.node))

    def __str__(self) -> str:
        return str({name: x for name, x in self.node.attrs.items() if x is not None})


def _run_padded(operands: Exacts, padded: _Original) -> Result:
    op, signature = padded.node.op, signature_of(padded.node.op.function)
    assert isinstance(op.axes, Sized)
    with setting(true_shapes, {}):
        arrays = list(map(_known_apart, operands, (x.shape for x in padded.node.inputs)))
        arrays[:1] = [op.axes.prepared(x, padded.node.attrs) for x in arrays[:1]]
        results = as_list(signature.call(op.function, padded.node.statics, arrays))
        return list(map(_as_declared, results, padded.node.outputs))


def _known_apart(x: Array, shape: tuple[Length, ...]) -> Array:
    """True shapes go by identity, and a slice with the room of its source is that very tracer."""
    _, known = (true_shapes.get() or {}).get(id(x), (x, shape))
    differs = list(map(str, known)) != list(map(str, shape))
    return known_as(lax.optimization_barrier(x) if differs else x, shape)


def _as_declared(result: Stored, value: Value) -> Stored:
    result = jax.tree.map(lambda x: fit(x, tuple(map(int, value.shape))), result)
    return result if isinstance(result, Packed) else result.astype(value.dtype)


@functools.cache
def _padded(op: Op) -> Op:
    def rule(operands: object, padded: _Original) -> list[Spec]:
        return [value.type for value in padded.node.outputs]

    return dataclasses.replace(op, function=_run_padded, rule=rule, id="")


class Demands:
    """What a program asks of its sizes. An exact one finds that out while it is traced."""

    def __init__(self, program: Program) -> None:
        nodes = [node for node in program.walk() if node.names]
        self._dims = dims_in((program.inputs, *(node.outputs for node in nodes)))
        # An op with no rule was typed on large sizes, and refuses only an empty axis besides.
        ruled = (node for node in nodes if node.op.rule and not node.programs)
        self._nodes = tuple({(x.op, x.statics, *_specs(x.inputs)): x for x in ruled}.values())

    def are_met(self, sizes: Mapping[str, int], rooms: Mapping[str, int]) -> bool:
        """Whether no op refuses these true sizes, and each fits its room and is not 0."""
        size_of = functools.cache(lambda dim: evaluate(dim, sizes))
        try:
            if not all(0 < size_of(dim) <= evaluate(dim, rooms) for dim in self._dims):
                return False
            return all(map(_is_typed, map_sizes(self._nodes, size_of)))
        except (MaxjaxError, ZeroDivisionError):
            return False


def _is_typed(node: Node) -> bool:
    assert node.op.rule is not None
    typed = signature_of(node.op.function).call(node.op.rule, node.statics, _specs(node.inputs))
    return [tuple(x.shape) for x in as_list(typed)] == [x.shape for x in node.outputs]


def _specs(values: Sequence[Shaped]) -> list[Spec]:
    return [Spec(x.shape, x.dtype) for x in values]
