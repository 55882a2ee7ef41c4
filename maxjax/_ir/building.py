"""Makes programs: from nothing, or from another one by a rule for each node."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence

from maxjax._ir.program import Input, Node, Program, Use, Value
from maxjax._kit.body import as_list
from maxjax._kit.inference import infer
from maxjax._kit.op import Op, Spec, Statics
from maxjax._kit.signature import signature_of
from maxjax._types.device import DeviceRef


class Builder:
    """Collects the nodes that take the place of a program's. Its values keep their ids."""

    def __init__(self, program: Program) -> None:
        self.nodes: list[Node] = []
        self._sources: dict[Value, Input | Node] = {x.value: x for x in program.inputs}
        made = (value for node in program.nodes for value in node.outputs)
        self._ids = itertools.count(1 + max((x.id for x in (*self._sources, *made)), default=-1))

    def source(self, value: Value) -> Input | Node:
        """Returns the input that a value is, or the node that gives it."""
        return self._sources[value]

    def keep(self, node: Node) -> tuple[Value, ...]:
        self.nodes.append(node)
        self._sources.update(dict.fromkeys(node.outputs, node))
        return node.outputs

    def call(self, op: Op, *args: object, origin: str = "", **named: object) -> tuple[Value, ...]:
        """Adds a call of an op, on the device of its first operand that is a value."""
        statics, operands = signature_of(op.function).split(args, named)
        inputs = tuple(x for x in operands if isinstance(x, Use))
        device = next(x.device for x in inputs if type(x) is Value)
        outputs = tuple(
            Value(next(self._ids), type.shape, type.dtype, type.device or device)
            for type in result_types(op, statics, inputs, device)
        )
        return self.keep(Node(op, statics, inputs, outputs, origin))


def make_node(op: Op, args: Sequence[object], outputs: Iterable[Value], origin: str = "") -> Node:
    """Returns a call of an op whose results have their values already."""
    statics, operands = signature_of(op.function).split(tuple(args), {})
    return Node(
        op, statics, tuple(x for x in operands if isinstance(x, Use)), tuple(outputs), origin
    )


def result_types(op: Op, statics: Statics, inputs: Iterable[Use], device: DeviceRef) -> list[Spec]:
    types = tuple(Spec(x.shape, x.dtype, getattr(x, "device", device)) for x in inputs)
    return as_list(infer(op, statics, types, True))


def types_by_rule(node: Node) -> list[Spec]:
    """Calls the shape rule of a node whose dims have their sizes. It raises if it refuses them."""
    assert node.op.rule is not None
    types = [Spec(x.shape, x.dtype) for x in node.inputs]
    return as_list(signature_of(node.op.function).call(node.op.rule, node.statics, types))


def rewrite(
    program: Program,
    rule: Callable[[Builder, Node], Sequence[Value] | None],
    *,
    is_deep: bool = True,
) -> Program:
    """Offers a rule each node in order, and if `is_deep` those of branches and loop bodies too.

    The rule adds nodes through the builder and returns the values that replace the node's results,
    or returns None to keep it.
    """
    builder = Builder(program)
    replaced: dict[Use, Value] = {}

    def current(value: Value) -> Value:
        return replaced.get(value, value)

    for node in program.nodes:
        if is_deep and node.programs:
            statics = (rewrite(s, rule) if type(s) is Program else s for s in node.statics)
            node = dataclasses.replace(node, statics=tuple(statics))
        if not replaced.keys().isdisjoint(node.inputs):
            node = dataclasses.replace(node, inputs=tuple(replaced.get(x, x) for x in node.inputs))
        results = rule(builder, node)
        if results is None:
            builder.keep(node)
        elif results != node.outputs:
            replaced.update(zip(node.outputs, results, strict=True))
    return Program(
        program.inputs,
        tuple(builder.nodes),
        tuple(map(current, program.outputs)),
        tuple((buffer, current(last)) for buffer, last in program.stores),
        tuple((name, current(count)) for name, count in program.counts),
    )
