"""Runs a program's ops on traced arrays, so that JAX can compile them as one."""

import collections
from collections.abc import Sequence
from typing import TypeAlias

import jax

from maxjax._ir.origins import named_scope
from maxjax._ir.program import Node, Program, Value
from maxjax._kit.body import Data, as_list, explaining, run_body
from maxjax._kit.checks import collecting, collector
from maxjax._kit.packed import Stored
from maxjax._kit.shapes import is_static, show
from maxjax.errors import MaxjaxError, ShapeError

# For each node, a number that it shares with those that do the same work, or None if none does.
Twins: TypeAlias = tuple[int | None, ...]


def find_twins(program: Program) -> Twins:
    """Numbers the nodes that do the same work.

    Call it while the dims still have names: two padded dims may get the same bucket size.
    """
    numbers: dict[object, int] = {}
    works = ((x.op, x.statics, *((y.shape, y.dtype) for y in x.inputs)) for x in program.nodes)
    twins = [numbers.setdefault(work, len(numbers)) for work in works]
    counts = collections.Counter(twins)
    return tuple(twin if counts[twin] > 1 else None for twin in twins)


def trace(program: Program, arguments: Sequence[Stored], twins: Twins = ()) -> list[Stored]:
    """Returns the outputs of a program whose dims have been given their sizes."""
    arrays = {x.value.id: array for x, array in zip(program.inputs, arguments, strict=True)}
    bodies: dict[int, _SharedBody] = {}
    for node, twin in zip(program.nodes, twins or [None] * len(program.nodes), strict=True):
        operands = [arrays[x.id] if isinstance(x, Value) else x.evaluate() for x in node.inputs]
        if twin is not None and twin not in bodies:
            bodies[twin] = _SharedBody(node)
        try:
            with named_scope(node.origin):
                results = _run(node, operands) if twin is None else bodies[twin].run(operands)
        except MaxjaxError as error:
            if node.origin:
                error.args = (f"{error.args[0]}\nThe call was recorded at {node.origin}.",)
            raise
        arrays.update(zip([x.id for x in node.outputs], results, strict=True))
    return [arrays[value.id] for value in program.outputs]


class _SharedBody:
    """The body of several nodes that do the same work, which JAX traces and lowers once.

    This saves tracing each layer of a model again. A body that makes a run-time check, or asks
    whether one has failed, depends on its place in the program, so it is traced at each node.
    """

    def __init__(self, node: Node) -> None:
        def body(*operands: Data) -> list[Stored] | None:
            with collecting(enabled=collector.get() is not None) as found:
                results = _run(node, operands)
            return None if found.is_consulted else results

        body.__name__ = node.op.name
        self._node, self._jitted = node, jax.jit(body)
        self._is_shared: bool | None = False if node.op.updates or node.op.has_effect else None

    def run(self, operands: list[Data]) -> list[Stored]:
        if self._is_shared is None:
            self._is_shared = self._jitted.eval_shape(*operands) is not None
        return self._jitted(*operands) if self._is_shared else _run(self._node, operands)


def _run(node: Node, operands: Sequence[Data]) -> list[Stored]:
    results = as_list(run_body(node.op, node.statics, operands))
    for array, value in zip(results, node.outputs, strict=True):
        if array.shape != value.shape and all(map(is_static, (*array.shape, *value.shape))):
            with explaining(node.op, node.statics, operands):
                raise ShapeError(
                    f"the named dims are too small: the result has shape {show(array.shape)}, "
                    f"where the graph expects {show(value.shape)}."
                )
    return results
