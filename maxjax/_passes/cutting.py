"""Cuts a program into the parts that run one after another.

A cut comes only where a size that depends on data is read, and where values cross devices. XLA
needs such a size before it can compile what follows:

    %1 = nonzero_length(%0)             Program: %1 = nonzero_length(%0)
    dim count = %1                      Count:   count = %1
    %2 = nonzero(%0, count)             Program: %2 = nonzero(%0, count)
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from maxjax._ir.program import Input, Kind, Node, Program, Value
from maxjax._types.device import DeviceRef


class Count(NamedTuple):
    """Reads the size of a dim, so that the parts after it can be compiled."""

    name: str
    value: Value


# A program runs on one device, and may donate its inputs of the kind BUFFER. A node spans devices.
Part: TypeAlias = Program | Node | Count


def cut(program: Program) -> list[Part]:
    groups = list(_groups(program))
    needs = [_needs(group) if isinstance(group, list) else used_by(group) for group in groups]
    last_use = {value: number for number, needed in enumerate(needs) for value in needed}
    ends = [*program.outputs, *(last for _, last in program.stores)]
    last_use.update(dict.fromkeys(ends, len(groups)))
    states = buffer_states(program)

    def as_program(nodes: list[Node], number: int) -> Program:
        stored = {x for node in nodes for x in node.inputs[: node.op.updates] if x in states}
        inputs = (
            Input(x, Kind.BUFFER if x in stored and last_use[x] == number else Kind.ARGUMENT)
            for x in needs[number]
        )
        outputs = (x for node in nodes for x in node.outputs if x in last_use)
        return Program(tuple(inputs), tuple(nodes), tuple(outputs))

    return [as_program(x, number) if isinstance(x, list) else x for number, x in enumerate(groups)]


def used_by(part: Part) -> list[Value]:
    if isinstance(part, Program):
        return [input.value for input in part.inputs]
    return [part.value] if isinstance(part, Count) else part.values


def buffer_states(program: Program) -> dict[Value, Value]:
    """Returns, for each value that a written buffer holds at some point, the buffer's input."""
    before = {
        new: old
        for node in program.nodes
        for old, new in zip(node.values[: node.op.updates], node.outputs, strict=False)
    }
    states = {}
    for buffer, state in program.stores:
        while state in before:
            states[state] = states[before[state]] = buffer
            state = before[state]
    return states


def _groups(program: Program) -> Iterator[list[Node] | Node | Count]:
    """Keeps a group open on each device, until something outside it needs one of its values."""
    groups: dict[DeviceRef, list[Node]] = {}
    storing: set[DeviceRef] = set()
    makers: dict[Value, list[Node]] = {}
    counts = {value: name for name, value in program.counts}

    def close(device: DeviceRef) -> list[Node]:
        storing.discard(device)
        return groups.pop(device)

    for node in program.nodes:
        if node.op.spans_devices:
            if node.op.updates:
                yield from map(close, list(groups))
            for x in node.values:
                if x in makers and groups.get(x.device) is makers[x]:
                    yield close(x.device)
            yield node
        else:
            # A store is made only if the checks before it pass, and whatever those after it find.
            for device in list(groups):
                if device != node.device and (node.op.updates or device in storing):
                    yield close(device)
            groups.setdefault(node.device, []).append(node)
            storing.update([node.device] if node.op.updates else [])
            makers.update(dict.fromkeys(node.outputs, groups[node.device]))
        for value in filter(counts.__contains__, node.outputs):
            if node.device in groups:
                yield close(node.device)
            yield Count(counts[value], value)
    yield from groups.values()


def _needs(nodes: list[Node]) -> list[Value]:
    made = {value for node in nodes for value in node.outputs}
    return list(dict.fromkeys(x for node in nodes for x in node.values if x not in made))
