"""Replaces two ops by one that does their work faster."""

import collections
from collections.abc import Sequence

from maxjax._ir.building import Builder, rewrite
from maxjax._ir.program import Node, Program, Use, Value
from maxjax._passes.pruning import prune


def join_pairs(program: Program) -> Program:
    """Applies each op's `pairing`, where nothing else reads the result of the first op."""
    # A branch's value may equal an outer one. Counting both only leaves a pair as it is.
    uses = collections.Counter[Use](x for node in program.walk() for x in node.values)
    uses.update(program.outputs)

    def joined(builder: Builder, node: Node) -> Sequence[Value] | None:
        if (pairing := node.op.pairing) is None:
            return None
        between, *others = node.inputs
        if not isinstance(between, Value) or uses[between] != 1:
            return None
        first = builder.source(between)
        if not (isinstance(first, Node) and first.op.function is pairing.first):
            return None
        arguments = first.arguments.values()
        if not pairing.suits(*arguments, *others):
            return None
        return builder.call(pairing.both, *arguments, *others, origin=node.origin)

    return prune(rewrite(program, joined))
