"""Runs a program's ops on traced arrays, so that JAX can compile them as one."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from maxjax._ir.origins import named_scope
from maxjax._ir.program import Node, Program, Value
from maxjax._kit.body import Data, as_list, explaining, run_body
from maxjax._kit.checks import Report, absorb, collecting, collector
from maxjax._kit.packed import Stored
from maxjax._kit.shapes import is_static, show
from maxjax.errors import MaxjaxError, ShapeError

# For each node, a number that it shares with those that do the same work, or None if none does.
Twins: TypeAlias = tuple[int | None, ...]
_Step: TypeAlias = tuple[Node, int | None]
_Arrays: TypeAlias = dict[int, Stored]  # by the ids of their values

_SECTION = 512  # nodes


def find_twins(program: Program) -> Twins:
    """Numbers the nodes that do the same work.

    Call it while the dims still have names: two padded dims may get the same bucket size.
    """
    numbers: dict[object, int] = {}
    works = ((x.op, x.statics, *((y.shape, y.dtype) for y in x.inputs)) for x in program.nodes)
    twins = [numbers.setdefault(work, len(numbers)) for work in works]
    counts = collections.Counter(twins)
    return tuple(twin if counts[twin] > 1 else None for twin in twins)


def trace(
    program: Program, arguments: Sequence[Stored], twins: Twins = (), *, in_sections: bool = False
) -> list[Stored]:
    """Returns the outputs of a program whose dims have been given their sizes.

    `in_sections` has a long program call parts of itself. XLA's CPU backend compares every two
    kernels of a function to find those that may run at once, which takes quadratic time.
    """
    arrays = {x.value.id: array for x, array in zip(program.inputs, arguments, strict=True)}
    bodies: dict[int, _SharedBody] = {}
    steps = list(zip(program.nodes, twins or [None] * len(program.nodes), strict=True))

    def run(steps: Sequence[_Step], arrays: _Arrays) -> None:
        for node, twin in steps:
            if twin is not None and twin not in bodies:
                bodies[twin] = _SharedBody(node)
            _run_at_its_line(node, None if twin is None else bodies[twin], arrays)

    if not in_sections or len(steps) <= 2 * _SECTION:
        run(steps, arrays)
        return [arrays[value.id] for value in program.outputs]
    last_reads = {x.id: i for i, node in enumerate(program.nodes) for x in node.values}
    last_reads.update({x.id: len(steps) for x in program.outputs})
    for start in range(0, len(steps), _SECTION):
        section = steps[start : start + _SECTION]
        if any(node.op.updates or node.op.has_effect for node, _ in section):
            run(section, arrays)  # a store needs to know of all the checks before it
            continue
        made = [x.id for node, _ in section for x in node.outputs]
        kept = [x for x in made if last_reads.get(x, 0) >= start + len(section)]
        taken = {x.id: arrays[x.id] for node, _ in section for x in node.values if x.id in arrays}
        arrays.update(_called(functools.partial(run, section), taken, kept))
    return [arrays[value.id] for value in program.outputs]


def _called(run: Callable[[_Arrays], None], taken: _Arrays, kept: Sequence[int]) -> _Arrays:
    """Runs some nodes as a function that XLA does not inline."""

    def section(arrays: _Arrays) -> tuple[_Arrays, Report | None]:
        with collecting(enabled=collector.get() is not None) as found:
            run(arrays)
        return {number: arrays[number] for number in kept}, found.report()

    results, report = set_xla_metadata(jax.jit(section)(taken), inlineable="false")
    if report is not None:
        absorb(report)
    return cast(_Arrays, results)


def _run_at_its_line(node: Node, body: "_SharedBody | None", arrays: _Arrays) -> None:
    operands = [arrays[x.id] if isinstance(x, Value) else x.evaluate() for x in node.inputs]
    try:
        with named_scope(node.origin):
            results = _run(node, operands) if body is None else body.run(operands)
    except MaxjaxError as error:
        if node.origin:
            error.args = (f"{error.args[0]}\nThe call was recorded at {node.origin}.",)
        raise
    arrays.update(zip([x.id for x in node.outputs], results, strict=True))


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
        asks = node.op.updates and collector.get() is not None  # as each store does
        self._is_shared: bool | None = False if asks or node.op.has_effect else None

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
