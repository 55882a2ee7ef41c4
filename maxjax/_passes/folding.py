"""Takes work that depends on weights alone out of the program, so that it is done once, at load.

    %1 = weight('w')
    %2 = mul(%1, 0.5)                   %2 = constant
    %3 = matmul(%0, %2)                 %3 = matmul(%0, %2)

The nodes that were taken out form a program of their own, which goes to a `Precompute`.
"""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import TypeAlias

from maxjax._ir.program import Input, Kind, Node, Program, Value
from maxjax._passes.pruning import prune

# Takes over a program of weights and constants, to run it at load and keep its outputs.
# It returns False if the work has to stay in the run, because it calls back into Python.
Precompute: TypeAlias = Callable[[Program], bool]

# Work on smaller weights costs a run less than compiling it apart would cost the load.
_LARGE = 2**16


def fold_moves(program: Program, precompute: Precompute) -> Program:
    """Moves weights, and parts of them, to the devices that use them."""
    # For each value that is the same in every run, the ops and weights that it is made of.
    recipes: dict[Value, object] = {x: x for x in program.values_of(Kind.WEIGHT, Kind.CONSTANT)}
    moved: list[Value] = []
    parts: list[Node] = []
    sent: set[object] = set()
    used = set(program.outputs)
    for node in program.nodes:
        is_known = bool(node.values) and all(x in recipes for x in node.values)
        if is_known and node.op.spans_devices and node.op.axes.is_view:
            moved += node.outputs
            sent.update(recipes[x] for x in node.values)
            recipes.update({x: x for x in node.outputs})
            continue
        used.update(node.values)
        is_pure = not (node.op.has_effect or node.op.updates or node.op.spans_devices)
        if is_known and is_pure and node.outputs and not node.names and _does_not_grow(node):
            parts.append(node)
            recipe = node.op, frozenset(recipes[x] for x in node.values)
            recipes.update(dict.fromkeys(node.outputs, recipe))
    # The part that stays at home is cut at load too, or the devices would do different work.
    for node in parts:
        if recipes[node.outputs[0]] in sent and not used.isdisjoint(node.outputs):
            moved += node.outputs
    return fold(program, moved, precompute)


def _does_not_grow(node: Node) -> bool:
    return sum(map(_elements, node.outputs)) <= sum(map(_elements, node.values))


def _elements(value: Value) -> int:
    return math.prod(map(int, value.shape))


def fold_constants(program: Program, precompute: Precompute) -> Program:
    """Computes what depends on weights alone, in no more memory than they take themselves."""
    sources = _sources(program)
    bytes_left = {x: _bytes(x) for x in program.values_of(Kind.WEIGHT, Kind.CONSTANT)}
    counts = {value for _, value in program.counts}
    needed = {*program.outputs, *counts, *(last for _, last in program.stores)}
    folded: list[Value] = []
    for node in reversed(program.nodes):
        wanted = [x for x in node.outputs if x in needed]
        is_constant = wanted and counts.isdisjoint(wanted) and wanted[0] in sources
        is_large = is_constant and sum(map(_elements, sources[wanted[0]])) >= _LARGE
        is_work = is_large and not node.op.axes.is_view
        if is_work and _charge(bytes_left, sources[wanted[0]], sum(map(_bytes, wanted))):
            folded += wanted
        elif wanted or node.op.has_effect:
            needed.update(node.values)
    return fold(program, folded[::-1], precompute)


def fold(program: Program, values: list[Value], precompute: Precompute) -> Program:
    """Makes constants of some values that depend on weights alone."""
    if not values:
        return program
    known = tuple(x for x in program.inputs if x.kind in (Kind.WEIGHT, Kind.CONSTANT))
    pure = tuple(node for node in program.nodes if not node.op.has_effect)
    if not precompute(prune(Program(known, pure, tuple(values)))):
        return program
    inputs = (*program.inputs, *(Input(value, Kind.CONSTANT) for value in values))
    folded = set(values)
    nodes = tuple(node for node in program.nodes if folded.isdisjoint(node.outputs))
    return prune(dataclasses.replace(program, inputs=inputs, nodes=nodes))


def _charge(bytes_left: dict[Value, int], weights: Collection[Value], size: int) -> bool:
    """Charges a result's bytes to the weights that it comes from, if they have that many left."""
    if not 0 < size <= sum(bytes_left[x] for x in weights):
        return False
    for weight in weights:
        taken = min(size, bytes_left[weight])
        bytes_left[weight] -= taken
        size -= taken
    return True


def _sources(program: Program) -> dict[Value, tuple[Value, ...]]:
    """Returns the values that are the same in every run, each with the inputs behind it."""
    sources: dict[Value, tuple[Value, ...]] = {
        x: (x,) for x in program.values_of(Kind.WEIGHT, Kind.CONSTANT)
    }
    for node in program.nodes:
        is_pure = not (node.op.has_effect or node.op.updates or node.op.spans_devices)
        if is_pure and all(x in sources for x in node.values) and not node.names:
            behind = dict.fromkeys(weight for x in node.values for weight in sources[x])
            sources.update(dict.fromkeys(node.outputs, tuple(behind)))
    return sources


def _bytes(value: Value) -> int:
    return _elements(value) * value.dtype.itemsize
