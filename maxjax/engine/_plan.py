"""Cuts a graph into stages: only at a size that depends on data, and between devices."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from maxjax._dispatch.blocks import Block, live_nodes
from maxjax._dispatch.nodes import Node, Symbol
from maxjax._dispatch.recorder import counts_behind, expand
from maxjax._kit.signature import map_sizes
from maxjax._types.device import DeviceRef
from maxjax._types.dim import names_in
from maxjax._types.tensor_type import TensorType, Type
from maxjax.engine._folding import fold_constants, fold_moves
from maxjax.engine._layouts import settle_layouts
from maxjax.engine._stages import Count, Exchange, Program, Stage
from maxjax.engine._weights import place
from maxjax.graph import Graph


@dataclass
class Plan:
    """All that a model needs to run. The first slots are the inputs.

    Attributes:
        constants: The slots as each run starts: weights and constants, and None elsewhere.
        feeds: The slots of hidden inputs, with their names and what gives their values.
        states: For each slot that holds a written buffer at some point, that input's position.
        released: For each stage, the slots that nothing after it needs.
    """

    name: str
    input_types: Sequence[Type]
    output_types: Sequence[TensorType]
    constants: list[Any]
    feeds: dict[int, tuple[str, Callable[[], Any]]]
    stages: Sequence[Stage]
    outputs: Sequence[int]
    states: dict[int, int]
    released: Sequence[Sequence[int]]


@dataclass
class _Cut:
    """Nodes that run as one program, or one node between devices, or a count to read."""

    nodes: list[Node] = field(default_factory=list)
    count: tuple[str, Symbol] | None = None

    def stores(self) -> bool:
        return any(node.op.updates for node in self.nodes)

    def made(self) -> dict[Symbol, None]:
        return dict.fromkeys(symbol for node in self.nodes for symbol in node.outputs)

    def needed(self) -> list[Symbol]:
        if self.count:
            return [self.count[1]]
        made = self.made()
        used = (x for node in self.nodes for x in node.inputs if isinstance(x, Symbol))
        return list(dict.fromkeys(x for x in used if x not in made))


def _cut(nodes: Sequence[Node], bindings: dict[str, Any]) -> Iterator[_Cut]:
    """Keeps a program open on each device, until something outside it needs one of its values."""
    programs: dict[DeviceRef, _Cut] = {}
    makers: dict[Symbol, _Cut] = {}
    counts = {symbol: name for name, symbol in bindings.items() if isinstance(symbol, Symbol)}
    for node in nodes:
        if node.op.spans_devices:
            for x in node.inputs:
                if isinstance(x, Symbol) and x in makers and programs.get(x.device) is makers[x]:
                    yield programs.pop(x.device)
            yield _Cut([node])
        else:
            # A store is made only if the checks before it pass, and whatever those after it find.
            for device, other in list(programs.items()):
                if device != node.device and (node.op.updates or other.stores()):
                    yield programs.pop(device)
            program = programs.setdefault(node.device, _Cut())
            program.nodes.append(node)
            makers.update(dict.fromkeys(node.outputs, program))
        for symbol in filter(counts.__contains__, node.outputs):
            if node.device in programs:
                yield programs.pop(node.device)
            yield _Cut(count=(counts[symbol], symbol))
    yield from programs.values()


def _buffer_states(graph: Graph, nodes: Sequence[Node]) -> dict[Symbol, int]:
    """Traces each written input back from its last store to the input itself."""
    replaced = {
        new: old
        for node in nodes
        for old, new in zip(node.inputs[: node.op.updates], node.outputs, strict=False)
    }
    states = {}
    for position, state in enumerate(graph._final_states):
        while state in replaced:
            states[state] = states[replaced[state]] = position
            state = replaced[state]
    return states


def make_plan(graph: Graph, weights: Mapping[Symbol, Any], check_indices: bool) -> Plan:
    recorder, outputs = graph._recorder, graph._finished_outputs()
    bindings = recorder.bindings

    def counts(node: Node) -> Any:
        named = names_in(size for symbol in node.outputs for size in symbol.shape)
        return counts_behind([*node.names, *named], bindings).values()

    nodes = live_nodes(recorder.nodes, [*outputs, *graph._final_states], counts)
    used = {x for node in nodes for x in node.inputs if isinstance(x, Symbol)}
    sources = {**recorder.constants, **weights}
    known = {symbol: place(sources[symbol], symbol.device) for symbol in sources if symbol in used}
    measured = [size for size in bindings.values() if isinstance(size, Symbol)]
    nodes = fold_moves(nodes, known)
    nodes = fold_constants(nodes, known, {*outputs, *graph._final_states, *measured})
    nodes = fold_moves(nodes, known)
    nodes = list(settle_layouts(nodes, [*known, *graph._inputs]))
    states = _buffer_states(graph, nodes)

    cuts = list(_cut(nodes, bindings))
    needs = [cut.needed() for cut in cuts]
    last_use = {symbol: number for number, needed in enumerate(needs) for symbol in needed}
    last_use.update(
        dict.fromkeys([*outputs, *(s for s in graph._final_states if s in states)], len(cuts))
    )
    slots = {symbol: slot for slot, symbol in enumerate(graph._inputs)}

    def slots_of(symbols: Sequence[Symbol]) -> list[int]:
        return [slots.setdefault(symbol, len(slots)) for symbol in symbols]

    stages: list[Stage] = []
    for number, (cut, needed) in enumerate(zip(cuts, needs, strict=True)):
        if cut.count:
            stages.append(Count(cut.count[0], slots_of(needed)[0]))
        elif (first := cut.nodes[0]).op.spans_devices:
            statics = map_sizes(first.statics, lambda dim: expand(dim, bindings))
            stages.append(
                Exchange(first.op, statics, slots_of(first.inputs), slots_of(first.outputs))
            )
        else:
            results = [symbol for symbol in cut.made() if symbol in last_use]
            stored = {x for node in cut.nodes for x in node.inputs[: node.op.updates]}
            donated = [
                position
                for position, symbol in enumerate(needed)
                if symbol in states and symbol in stored and last_use[symbol] == number
            ]
            block = Block.of(needed, cut.nodes, results, bindings)
            name = re.sub(r"\W", "_", str(graph.name), flags=re.ASCII)
            ends = slots_of(needed), slots_of(results)
            stages.append(Program(name, block, first.device, *ends, donated, check_indices))

    return Plan(
        name=graph.name,
        input_types=graph._input_types,
        output_types=graph.output_types,
        constants=[known.get(symbol) for symbol in slots],
        feeds={
            slots[feed.symbol]: (name, feed.provide)
            for name, feed in recorder.feeds.items()
            if feed.symbol in slots
        },
        stages=stages,
        outputs=slots_of(outputs),
        states={slots[symbol]: position for symbol, position in states.items() if symbol in slots},
        released=[
            [slots[s] for s in needed if last_use[s] == number and s not in known]
            for number, needed in enumerate(needs)
        ],
    )
