"""Lets one compiled program serve every size of some named dims, up to their bucket sizes.

`pad` wraps each op that would read the padding, so that its body learns the true shapes.
`with_sizes` then gives each dim its bucket size. With a bucket size of 16 for `n`:

    %1: [n] = exp(%0)                   %1: [16] = exp(%0)
    %2: [1] = sum(%1)                   %2: [1] = sum(%1), with zeros from position n on
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import jax
from jax import Array, lax

from maxjax._ir.building import Builder, rewrite, types_by_rule
from maxjax._ir.program import Kind, Node, Program, Value
from maxjax._kit.body import Result, as_list
from maxjax._kit.op import Op, Spec
from maxjax._kit.packed import Packed, Stored
from maxjax._kit.padding import extent, fit, known_as, true_shapes
from maxjax._kit.roles import Exacts
from maxjax._kit.signature import MapsSizes, dims_in, map_sizes, signature_of
from maxjax._kit.traits import Sized
from maxjax._types.defaults import setting
from maxjax._types.dim import Dim, Length, evaluate, names_in
from maxjax.errors import MaxjaxError


def exact_dims(program: Program) -> dict[str, str]:
    """Returns the named dims that cannot be padded, each with the first reason found."""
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
    """Returns the names whose growth can make a size smaller, as `n` does for `16 - n`.

    It only tries some sizes. `Demands` checks each real one, so a miss here costs just a compile.
    """
    names = names_in([dim])

    def falls(name: str) -> bool:
        try:
            sizes = [evaluate(dim, dict.fromkeys(names, 24) | {name: n}) for n in range(1, 200)]
        except ZeroDivisionError:
            return True
        return sizes != sorted(sizes)

    return list(filter(falls, names))


def pad(program: Program, names: Collection[str]) -> Program:
    """Wraps each op that must mask padding along these dims, and passes it the true shapes."""

    def rule(builder: Builder, node: Node) -> Sequence[Value] | None:
        if not isinstance(node.op.axes, Sized) or not set(names) & set(node.names):
            return None
        statics = len(node.inputs), _Original(_types_only(node))
        return builder.keep(dataclasses.replace(node, op=_padded(node.op), statics=statics))

    return rewrite(program, rule)


def _types_only(node: Node) -> Node:
    """Forgets which arrays a node takes and gives, so that nodes of the same work compare equal."""
    inputs = tuple(Value(0, x.shape, x.dtype, node.device) for x in node.inputs)
    outputs = tuple(x._replace(id=0) for x in node.outputs)
    return dataclasses.replace(node, inputs=inputs, outputs=outputs)


def with_sizes(program: Program, sizes: Mapping[str, int], padded: Collection[str]) -> Program:
    """Gives the dims their sizes. A `padded` name's is a bucket size, and becomes an `Extent`."""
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
    """Records an operand's true shape, on a copy if its tracer is already known by another shape.

    True shapes are looked up by a tracer's identity. A slice that has the bucket size of its source
    is the same tracer as that source, though its true size is smaller.
    """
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
    """The conditions that a program's ops put on its true sizes.

    An unpadded program checks them while it is traced. A padded one is traced once for many sizes,
    so each new size is checked here first.
    """

    def __init__(self, program: Program) -> None:
        nodes = [node for node in program.walk() if node.names]
        self._dims = dims_in((program.inputs, *(node.outputs for node in nodes)))
        # An op with no rule was typed on large sizes, and refuses only an empty axis besides.
        ruled = (node for node in nodes if node.op.rule and not node.programs)
        self._nodes = tuple(
            {(x.op, x.statics, *((y.shape, y.dtype) for y in x.inputs)): x for x in ruled}.values()
        )

    def are_met(self, sizes: Mapping[str, int], buckets: Mapping[str, int]) -> bool:
        """Whether every op accepts these true sizes, and each is above 0 and fits its bucket."""
        size_of = functools.cache(lambda dim: evaluate(dim, sizes))
        try:
            if not all(0 < size_of(dim) <= evaluate(dim, buckets) for dim in self._dims):
                return False
            return all(map(_is_typed, map_sizes(self._nodes, size_of)))
        except (MaxjaxError, ZeroDivisionError):
            return False


def _is_typed(node: Node) -> bool:
    return [tuple(x.shape) for x in types_by_rule(node)] == [x.shape for x in node.outputs]
