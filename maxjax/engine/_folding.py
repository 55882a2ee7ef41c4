"""Work on weights that is done once, at load, and not in every run.

Each step takes a graph's nodes and returns those that are left to run. `known` holds the values
of the weights and constants, and gains those that a step computes.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax

from maxjax._dispatch import mode
from maxjax._dispatch.blocks import Block, live_nodes
from maxjax._dispatch.nodes import Node, Symbol
from maxjax._kit.moving import transfer
from maxjax._kit.shapes import is_static
from maxjax.engine._stages import Program
from maxjax.engine._weights import place

# Work on smaller weights costs a run less than compiling it apart would cost the load.
_LARGE = 2**16

# XLA reads through these, so keeping their results would only take memory.
_VIEWS = frozenset(
    ["copy", "flatten", "permute", "rebind", "reshape", "squeeze", "transpose", "unsqueeze"]
)


def fold_moves(nodes: Sequence[Node], known: dict[Symbol, Any]) -> list[Node]:
    """Moves known values to their devices."""
    left = []
    for node in nodes:
        source = node.inputs[0] if node.op is transfer else None
        if isinstance(source, Symbol) and source in known:
            known[node.outputs[0]] = place(known[source], node.outputs[0].device)
        else:
            left.append(node)
    return left


def fold_constants(
    nodes: Sequence[Node], known: dict[Symbol, Any], results: Collection[Symbol]
) -> list[Node]:
    """Computes what depends on known values alone, in no more memory than they take themselves.

    Args:
        results: The symbols that every run must make anew.
    """
    if mode.current_trace() is not None:
        return list(nodes)  # no program can run here
    sources = _large_sources(nodes, known)
    room = {x: _bytes(x) for x in known}

    needed, left, folded = set(results), [], set()
    for node in reversed(nodes):
        wanted = needed.intersection(node.outputs)
        if not (wanted or node.op.has_effect):
            continue
        is_constant = wanted and wanted.isdisjoint(results) and wanted <= sources.keys()
        is_work = is_constant and node.op.name not in _VIEWS
        if is_work and _take_room(room, sources[node.outputs[0]], sum(map(_bytes, wanted))):
            folded |= wanted
        else:
            left.append(node)
            needed.update(_symbols(node))
    for device in {symbol.device for symbol in folded}:
        made = [x for node in nodes for x in node.outputs if x in folded and x.device == device]
        if not _compute(made, nodes, known):
            return list(nodes)
    return left[::-1]


def _take_room(room: dict[Symbol, int], weights: Collection[Symbol], size: int) -> bool:
    """Charges a result's bytes to the weights that it comes from, if they have that many left."""
    if not 0 < size <= sum(room[x] for x in weights):
        return False
    for weight in weights:
        taken = min(size, room[weight])
        room[weight] -= taken
        size -= taken
    return True


def _large_sources(
    nodes: Sequence[Node], known: dict[Symbol, Any]
) -> dict[Symbol, tuple[Symbol, ...]]:
    """Returns the symbols that are the same in every run, each with the large ones behind it."""
    sources: dict[Symbol, tuple[Symbol, ...]]
    sources = {x: (x,) if math.prod(x.shape) >= _LARGE else () for x in known}
    for node in nodes:
        op, inputs = node.op, list(_symbols(node))
        is_pure = not (op.has_effect or op.updates or op.spans_devices or node.names)
        is_sized = all(is_static(size) for x in node.outputs for size in x.shape)
        if is_pure and is_sized and all(x in sources for x in inputs):
            behind = dict.fromkeys(weight for x in inputs for weight in sources[x])
            sources.update(dict.fromkeys(node.outputs, tuple(behind)))
    return sources


def _compute(wanted: list[Symbol], nodes: Sequence[Node], known: dict[Symbol, Any]) -> bool:
    """Adds symbols of one device to `known`, unless that would do what is due in a run."""
    pure = [node for node in nodes if not node.op.has_effect]
    steps = live_nodes(pure, wanted, lambda node: ())
    given = list(dict.fromkeys(x for node in steps for x in _symbols(node) if x in known))
    block = Block.of(given, steps, wanted, {})
    slots = range(len(given)), range(len(given), len(given) + len(wanted))
    program = Program("fold", block, wanted[0].device, *slots, donated=(), check_indices=True)
    values = [known[x] for x in given] + [None] * len(wanted)
    with jax.enable_x64(True), mode.off_mesh():
        if program.has_effects(values):
            return False
        report = program.run(values, {})
    if report is not None and report.failure() is not None:
        return False
    known.update(zip(wanted, values[len(given) :], strict=True))
    return True


def _symbols(node: Node) -> Iterator[Symbol]:
    return (x for x in node.inputs if isinstance(x, Symbol))


def _bytes(symbol: Symbol) -> int:
    return math.prod(symbol.shape) * symbol.dtype.itemsize
