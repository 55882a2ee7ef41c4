"""Drops the run-time checks of indices that cannot be out of range.

Here `%0` has the shape `[n]`, so `argsort` gives only indices below `n`:

    %1 = argsort(%0)                    %1 = argsort(%0)
    %2 = gather(%0, %1), checked        %2 = gather(%0, %1), unchecked
"""

import dataclasses
import functools
from collections.abc import Sequence

from maxjax._ir.building import Builder, rewrite
from maxjax._ir.program import Literal, Node, Program, Use, Value
from maxjax._kit.checks import collecting
from maxjax._kit.op import Op
from maxjax._kit.shapes import is_static
from maxjax._types.dim import Length


def prove_indices(program: Program) -> Program:
    """Turns off the check of each op whose indices have a bound within the op's `indexed_size`."""
    return rewrite(program, _proven)


def _proven(builder: Builder, node: Node) -> Sequence[Value] | None:
    if node.op.indexed_size is None:
        return None
    size, bound = node.op.indexed_size(**node.arguments), _bound(builder, node.inputs[-1])
    if bound is None or not (
        bound == size or (is_static(bound) and is_static(size) and bound < size)
    ):
        return None
    return builder.keep(dataclasses.replace(node, op=_unchecked(node.op)))


def _bound(builder: Builder, x: Use) -> Length | None:
    """Returns the least size that is known to hold all of these indices."""
    if isinstance(x, Literal):
        indices = x.evaluate().ravel().tolist()
        return max((max(i + 1, -i) for i in indices), default=0)
    while isinstance(x, Value) and isinstance(source := builder.source(x), Node):
        if source.op.index_bound and x == source.outputs[-1]:
            return source.op.index_bound(**source.arguments)
        if not source.op.axes.is_view:
            break
        x = source.inputs[0]
    return None


@functools.cache
def _unchecked(op: Op) -> Op:
    @functools.wraps(op.function)
    def function(*args: object, **kwargs: object) -> object:
        with collecting(enabled=False):
            return op.function(*args, **kwargs)

    return dataclasses.replace(op, function=function, indexed_size=None, id="")
