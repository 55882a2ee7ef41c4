"""Runs a large batch in parts, so that what one op writes is still in the CPU's cache for the next.

With a batch of 32 and parts of 8 rows:

    %2: [batch, 512] = matmul(%0, %1)       %3: [batch, 512] = a loop over 4 parts of %0:
    %3: [batch, 512] = relu(%2)                 %2: [8, 512] = matmul(%0, %1)
                                                %3: [8, 512] = relu(%2)
"""

import dataclasses
import math
import os
from collections.abc import Collection, Mapping

from maxjax._ir.building import make_node
from maxjax._ir.program import Node, Program, SizeOperand, Value
from maxjax._ir.tracing import find_twins
from maxjax._kit.signature import dims_in
from maxjax._kit.traits import Sized
from maxjax._passes.padding import pad, with_sizes
from maxjax._types.dim import Dim, evaluate, names_in
from maxjax.ops._shared.branching import BY_PARTS

# With fewer rows for each core, a product spends its time on rearranging its weight.
_FEWEST_ROWS = 512 * (os.cpu_count() or 1)
_FEWEST_PACKED_ROWS = 24 * (os.cpu_count() or 1)  # and one of packed weights on reading them
_CACHED_BYTES = 2**23


def split_batch(program: Program, sizes: Mapping[str, int], padded: Collection[str]) -> Program:
    """Makes the program a loop over parts of a named dim, if no op mixes the rows of that dim."""
    batch = next((x.shape[0] for x in program.outputs if x.shape), None)
    if not isinstance(batch, Dim) or names_in([batch]) != [name := str(batch)]:
        return program
    rows = _rows_of_a_part(program, batch, sizes)
    if not (rows and _keeps_rows_apart(program, batch)):
        return program
    # Of a padded batch the last part may be short, unless each has one row.
    within = [other for other in padded if other != name or rows > 1]
    masked = pad(program, within)
    body = with_sizes(masked, {**sizes, name: rows}, within)
    inputs = tuple(input.value for input in program.inputs)
    cut = tuple(i for i, x in enumerate(inputs) if x.shape[:1] == (batch,))
    arguments = inputs, body, find_twins(masked), cut, batch
    return dataclasses.replace(program, nodes=(make_node(BY_PARTS, arguments, program.outputs),))


def _rows_of_a_part(program: Program, batch: Dim, sizes: Mapping[str, int]) -> int | None:
    def count(shape: tuple[Dim | int, ...]) -> int:
        return math.prod(evaluate(size, sizes) for size in shape)

    results = [x for node in program.nodes for x in node.outputs if x.shape[:1] == (batch,)]
    largest = max((count(x.shape) * x.dtype.itemsize for x in results), default=0)
    if largest <= _CACHED_BYTES:
        return None
    weighted = [
        (count(x.shape[1:-1]), _FEWEST_PACKED_ROWS if node.op.takes_panels else _FEWEST_ROWS)
        for node in program.nodes
        if any(len(x.shape) > 1 and x.shape[0] != batch for x in node.values)
        for x in node.outputs
        if x.shape[:1] == (batch,)
    ]
    # A last product on one row of each sample, such as a classifier's, is too small to count.
    needs = [(n, rows) for n, rows in weighted if n > 1] or weighted or [(1, _FEWEST_ROWS)]
    fewest, whole = max(-(-rows // positions) for positions, rows in needs), count((batch,))
    fitting = whole * _CACHED_BYTES // (2 * largest)  # rows whose results take half of the cache
    parts = [
        n for n in range(fewest, min(whole // 2, max(fitting, 4 * fewest)) + 1) if whole % n == 0
    ]
    return max((n for n in parts if n <= fitting), default=min(parts, default=None))


def _keeps_rows_apart(program: Program, batch: Dim) -> bool:
    """Whether each row of the outputs depends only on that row of the inputs, and on weights."""

    def mentions(part: object) -> bool:
        return str(batch) in names_in(dims_in(part))

    def has_rows(x: Value) -> bool:
        return x.shape[:1] == (batch,) and not mentions(x.shape[1:])

    def is_rowwise(node: Node) -> bool:
        if any(type(x) is SizeOperand and mentions(x) for x in node.inputs):
            return False
        if not all(map(has_rows, (*filter(mentions, node.values), *node.outputs))):
            return False
        if isinstance(node.op.axes, Sized) and not any(map(has_rows, node.values)):
            return False  # it takes another size to be the batch's, as a reshape may
        rowwise = node.op.rowwise
        return rowwise(**node.arguments) if callable(rowwise) else rowwise

    inputs = filter(mentions, (input.value for input in program.inputs))
    return (
        not any(node.op.updates or node.op.has_effect for node in program.nodes)
        and all(map(has_rows, (*inputs, *program.outputs)))
        and all(map(is_rowwise, filter(mentions, program.nodes)))
    )
