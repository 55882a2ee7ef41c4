"""Tells products how their weights lie in memory, which tracing cannot see."""

from collections.abc import Sequence

from maxjax._ir.building import Builder, rewrite
from maxjax._ir.program import Kind, Node, Program, Value
from maxjax._kit.body import as_list
from maxjax._kit.inference import infer
from maxjax._kit.op import Spec
from maxjax._kit.traits import View


def settle_layouts(program: Program) -> Program:
    """Uses an op's `by_stored_matrix` where its last operand is an input, or its transpose."""
    return rewrite(program, _by_stored_matrix)


def _by_stored_matrix(builder: Builder, node: Node) -> Sequence[Value] | None:
    if node.op.by_stored_matrix is None:
        return None
    matrix, swaps = node.inputs[-1], 0
    if not isinstance(matrix, Value) or len(matrix.shape) != 2:
        return None
    while isinstance(source := builder.source(matrix), Node):
        if not _is_transpose(source):
            return None
        matrix, swaps = source.values[0], swaps + 1
    if source.kind is Kind.CAPTURED:
        return None
    arguments = *node.inputs[:-1], matrix, swaps % 2
    return builder.call(node.op.by_stored_matrix, *arguments, origin=node.origin)


def _is_transpose(node: Node) -> bool:
    if not isinstance(node.op.axes, View) or [len(x.shape) for x in node.values] != [2]:
        return False
    oblong = Spec((2, 3), node.values[0].dtype)
    return as_list(infer(node.op, node.statics, (oblong,), True))[0].shape == (3, 2)
