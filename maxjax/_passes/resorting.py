"""Replaces a node that refuses the sizes by what its op offers `otherwise`.

Where a JAX function was traced for `n >= 4`, and `n` is 2:

    %1 = max_pool2d(%0)
    %2 = traced_for(%1, %0, n >= 4)         %2 = the function itself, on %0
"""

import dataclasses
from collections.abc import Mapping, Sequence

from maxjax._ir.building import Builder, make_node, rewrite, types_by_rule
from maxjax._ir.program import Node, Program, Value
from maxjax._kit.shapes import UndecidedSize
from maxjax._kit.signature import map_sizes
from maxjax._passes.pruning import prune
from maxjax._types.dim import evaluate
from maxjax.errors import ShapeError


def resort(program: Program, sizes: Mapping[str, int]) -> Program:
    """The nodes that only such a node needed are dropped, since they may refuse the sizes too."""
    if not any(node.op.otherwise for node in program.walk()):
        return program

    def rule(builder: Builder, node: Node) -> Sequence[Value] | None:
        if node.programs:
            statics = (resort(x, sizes) if type(x) is Program else x for x in node.statics)
            return builder.keep(dataclasses.replace(node, statics=tuple(statics)))
        if not (node.op.otherwise and node.op.rule):
            return None
        try:
            types_by_rule(map_sizes(node, lambda dim: evaluate(dim, sizes)))
        except (ShapeError, UndecidedSize):
            if (other := node.op.otherwise(**node.arguments)) is None:
                raise
            return builder.keep(make_node(*other, node.outputs, node.origin))
        return None

    changed = rewrite(program, rule, is_deep=False)
    return dataclasses.replace(changed, nodes=prune(changed).nodes)
