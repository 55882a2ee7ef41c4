"""Makes one call of the equal calls of an op that `is_shared`, such as a check in every layer.

%3 = ragged_span(%0, %1)            %3 = ragged_span(%0, %1)
%4 = ragged_span(%0, %1)
%5 = cache_read(%2, %4)             %5 = cache_read(%2, %3)
"""

from collections.abc import Sequence

from maxjax._ir.building import Builder, rewrite
from maxjax._ir.program import Node, Program, Value


def share_calls(program: Program) -> Program:
    first: dict[object, Sequence[Value]] = {}

    def shared(builder: Builder, node: Node) -> Sequence[Value] | None:
        if not node.op.is_shared:
            return None
        if (call := (node.op, node.statics, node.inputs, node.device)) not in first:
            first[call] = builder.keep(node)
        return first[call]

    has_any = any(node.op.is_shared for node in program.nodes)
    return rewrite(program, shared, is_deep=False) if has_any else program
