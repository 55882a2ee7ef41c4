"""A run of nodes as a closed function that JAX can trace: a program, a branch or a loop body.

Blocks compare by structure, so one that is recorded twice is compiled once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from maxjax._dispatch.nodes import Node, SizeOperand, Symbol
from maxjax._dispatch.recorder import expand
from maxjax._kit.body import explaining, run_body
from maxjax._kit.op import Op
from maxjax._kit.shapes import is_static, show
from maxjax._kit.signature import map_sizes
from maxjax.errors import MaxjaxError, ShapeError

# A larger host array is an argument of the program, not a part of its text.
LITERAL_SIZE = 64


class _Literal(NamedTuple):
    data: bytes
    shape: tuple[int, ...]
    dtype: np.dtype

    def evaluate(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class _Step(NamedTuple):
    op: Op
    statics: tuple[Any, ...]
    inputs: tuple[Any, ...]  # numbers of earlier values, literals and size operands
    shapes: tuple[tuple[Any, ...], ...]
    origin: str

    def map_sizes(self, convert: Callable[[Any], Any]) -> _Step:
        statics, inputs, shapes = convert((self.statics, self.inputs, self.shapes))
        return _Step(self.op, statics, inputs, shapes, self.origin)


class Block(NamedTuple):
    """Values are numbered: first the parameters, then each step's results."""

    steps: tuple[_Step, ...]
    results: tuple[int, ...]

    @classmethod
    def of(
        cls,
        parameters: Sequence[Symbol],
        nodes: Iterable[Node],
        results: Sequence[Symbol],
        bindings: dict[str, Any],
    ) -> Block:
        numbers = {symbol: number for number, symbol in enumerate(parameters)}

        def reference(x: Any) -> Any:
            if isinstance(x, Symbol):
                return numbers[x]
            return x if isinstance(x, SizeOperand) else _Literal(x.tobytes(), x.shape, x.dtype)

        steps = []
        for node in nodes:
            inputs = tuple(map(reference, node.inputs))
            shapes = tuple(symbol.shape for symbol in node.outputs)
            steps.append(_Step(node.op, node.statics, inputs, shapes, node.origin))
            for symbol in node.outputs:
                numbers[symbol] = len(numbers)
        block = cls(tuple(steps), tuple(numbers[symbol] for symbol in results))
        return map_sizes(block, lambda dim: expand(dim, bindings))

    def map_sizes(self, convert: Callable[[Any], Any]) -> Block:
        return Block(convert(self.steps), self.results)

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        """Traces the block, whose dims have been given their sizes."""
        values = list(arguments)
        for step in self.steps:
            operands = [values[x] if type(x) is int else x.evaluate() for x in step.inputs]
            try:
                values += _run_step(step, operands)
            except MaxjaxError as error:
                error.args = (f"{error.args[0]}\nThe call was recorded at {step.origin}.",)
                raise
        return [values[number] for number in self.results]

    def __repr__(self) -> str:
        return f"{{{', '.join(step.op.name for step in self.steps)}}}"


def _run_step(step: _Step, operands: list[Any]) -> list[Any]:
    result = run_body(step.op, step.statics, operands)
    results = result if isinstance(result, list) else [result]
    for array, shape in zip(results, step.shapes, strict=True):
        if array.shape != shape and all(map(is_static, (*array.shape, *shape))):
            with explaining(step.op, step.statics, operands):
                raise ShapeError(
                    f"the named dims are too small: the result has shape {show(array.shape)}, "
                    f"where the graph expects {show(shape)}."
                )
    return results


def live_nodes(
    nodes: Sequence[Node], roots: Iterable[Symbol], counts: Callable[[Node], Iterable[Symbol]]
) -> list[Node]:
    """Returns the nodes that have an effect or that `roots` depend on, in order."""
    needed, live = set(roots), []
    for node in reversed(nodes):
        if node.op.has_effect or not needed.isdisjoint(node.outputs):
            live.append(node)
            needed.update(x for x in node.inputs if isinstance(x, Symbol))
            needed.update(counts(node))
    return live[::-1]
