"""Finds the nodes in which several devices do the same work, for `merging.py`.

cpu:0: matmul, add, relu            (matmul on cpu:0, matmul on cpu:1),
cpu:1: matmul, relu                 (relu on cpu:0, relu on cpu:1)
"""

import difflib
from collections.abc import Hashable, Sequence

from maxjax._ir.program import Node, Program, Use, Value
from maxjax._types.device import DeviceRef


def match(lanes: Sequence[Sequence[Node]]) -> list[tuple[Node, ...]]:
    """Returns, in order, the calls that every lane makes. Their operands' values may differ."""
    numbers: dict[Hashable, int] = {}
    first, *others = ([numbers.setdefault(_key(x), len(numbers)) for x in lane] for lane in lanes)
    partners = [_partners(first, other) for other in others]
    return [
        (node, *(lane[found[i]] for lane, found in zip(lanes[1:], partners, strict=True)))
        for i, node in enumerate(lanes[0])
        if all(i in found for found in partners)
    ]


def _partners(first: list[int], other: list[int]) -> dict[int, int]:
    if first == other:
        return {i: i for i in range(len(first))}
    blocks = difflib.SequenceMatcher(None, first, other, autojunk=False).get_matching_blocks()
    return {i + k: j + k for i, j, size in blocks for k in range(size)}


def _key(node: Node) -> Hashable:
    types = tuple((x.shape, x.dtype) for x in node.inputs)
    return node.op, tuple(map(_unplaced, node.statics)), types, *(x.shape for x in node.outputs)


def _unplaced(static: object) -> Hashable:
    if not isinstance(static, Program):
        return DeviceRef if isinstance(static, DeviceRef) else static
    nodes = ((_key(node), _bare(node.inputs), _bare(node.outputs)) for node in static.nodes)
    return _bare([input.value for input in static.inputs]), *nodes, _bare(static.outputs)


def _bare(values: Sequence[Use]) -> Hashable:
    return tuple(x[:3] if isinstance(x, Value) else x for x in values)
