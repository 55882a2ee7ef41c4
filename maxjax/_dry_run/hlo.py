"""Reads the launches and the collectives out of the text of an optimized XLA program."""

import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from maxjax._dry_run.report import Collective

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^  (?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b[a-z]+?(\d*)(?:e\dm\d\w*)?\[([\d,]*)\]")
_CALLED = re.compile(
    r"(?:body|condition|calls|to_apply|\w+_computations?)=\{?((?:%[\w.-]+(?:, )?)+)"
)

_CALLS_OTHERS = {"async-start", "call", "conditional", "while"}
_LAUNCHES_NOTHING = _CALLS_OTHERS | {
    *("add-dependency", "after-all", "bitcast", "constant", "get-tuple-element", "opt-barrier"),
    *("parameter", "tuple"),
}

# How many times its operand a card sends, on a ring of n cards.
_SENT: dict[str, Callable[[int], float]] = {
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-gather": lambda n: n - 1,
    "all-to-all": lambda n: (n - 1) / n,
    "reduce-scatter": lambda n: (n - 1) / n,
    "collective-broadcast": lambda n: 1,
    "collective-permute": lambda n: 1,
}


class _Instruction(NamedTuple):
    opcode: str
    operand_bytes: int
    attributes: str


def launches(text: str) -> int:
    """Counts the kernels, copies and calls of libraries. Those in a loop count once."""
    opcodes = (x.opcode for x in _instructions(text))
    return sum(x not in _LAUNCHES_NOTHING and not x.endswith("-done") for x in opcodes)


def collectives(text: str, cards: int) -> Iterator[Collective]:
    for opcode, size, attributes in _instructions(text):
        kind = opcode.removesuffix("-start")
        if kind in _SENT:
            group = _first_group(attributes, cards)
            yield Collective(kind, round(size * _SENT[kind](len(group))), group)


def _instructions(text: str) -> Iterator[_Instruction]:
    """Yields those that the host goes through, in order: none from inside a fusion."""
    bodies = {"" if is_entry else name: body for is_entry, name, body in _COMPUTATION.findall(text)}

    def walk(computation: str) -> Iterator[_Instruction]:
        sizes: dict[str, int] = {}
        for name, types, opcode, operands, attributes in _INSTRUCTION.findall(bodies[computation]):
            sizes[name] = _bytes_of(types)
            taken = sum(sizes.get(x, 0) for x in re.findall(r"%([\w.-]+)", operands))
            yield _Instruction(opcode, taken, attributes)
            for names in _CALLED.findall(attributes) if opcode in _CALLS_OTHERS else ():
                for called in re.findall(r"%([\w.-]+)", names):
                    yield from walk(called)

    return walk("")


def _bytes_of(types: str) -> int:
    return sum(
        int(bits or 8) * math.prod(_numbers(shape)) // 8 for bits, shape in _ARRAY.findall(types)
    )


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def _first_group(attributes: str, cards: int) -> tuple[int, ...]:
    """XLA writes groups as lists, as a reshaped and transposed range, or as axes of a mesh."""
    if pairs := re.search(r"source_target_pairs=\{([\d,{}]*)\}", attributes):
        return tuple(sorted(set(_numbers(pairs[1]))))
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return tuple(_numbers(listed[1]))
    order = np.arange(cards)
    if ranged := re.search(r"(?:<=|device_ids=\()\[([\d,]+)\]T\(([\d,]+)\)", attributes):
        order = order.reshape(_numbers(ranged[1])).transpose(_numbers(ranged[2]))
    if sizes := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
        return tuple(order.ravel()[: int(sizes[1])].tolist())
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", attributes):
        axes = re.findall(r"('[^']*')=(\d+)", mesh[1])
        own = tuple(slice(None) if name in mesh[2] else 0 for name, _ in axes)
        return tuple(order.reshape([int(size) for _, size in axes])[own].ravel().tolist())
    return tuple(range(cards))
