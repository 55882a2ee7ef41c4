"""Runs a program's ops on traced arrays, so that JAX can compile them as one."""

from collections.abc import Sequence

from maxjax._ir.origins import named_scope
from maxjax._ir.program import Node, Program, Value
from maxjax._kit.body import Data, as_list, explaining, run_body
from maxjax._kit.packed import Stored
from maxjax._kit.shapes import is_static, show
from maxjax.errors import MaxjaxError, ShapeError


def trace(program: Program, arguments: Sequence[Stored]) -> list[Stored]:
    """Returns the outputs of a program whose dims have been given their sizes."""
    arrays = {x.value.id: array for x, array in zip(program.inputs, arguments, strict=True)}
    for node in program.nodes:
        operands = [arrays[x.id] if isinstance(x, Value) else x.evaluate() for x in node.inputs]
        try:
            arrays.update(zip([x.id for x in node.outputs], _run(node, operands), strict=True))
        except MaxjaxError as error:
            error.args = (f"{error.args[0]}\nThe call was recorded at {node.origin}.",)
            raise
    return [arrays[value.id] for value in program.outputs]


def _run(node: Node, operands: list[Data]) -> list[Stored]:
    with named_scope(node.origin):
        results = as_list(run_body(node.op, node.statics, operands))
    for array, value in zip(results, node.outputs, strict=True):
        if array.shape != value.shape and all(map(is_static, (*array.shape, *value.shape))):
            with explaining(node.op, node.statics, operands):
                raise ShapeError(
                    f"the named dims are too small: the result has shape {show(array.shape)}, "
                    f"where the graph expects {show(value.shape)}."
                )
    return results
