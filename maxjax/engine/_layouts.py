"""Tells a graph's products how their weights lie in memory, which tracing cannot see."""

import dataclasses
import inspect
from collections.abc import Iterable, Iterator

from maxjax._dispatch.nodes import Node, Symbol
from maxjax._kit.signature import signature_of
from maxjax.ops.products import matmul, stored_product
from maxjax.ops.shaping import permute, transpose

_MATMUL = inspect.unwrap(matmul)
_PERMUTE = inspect.unwrap(permute)
_TRANSPOSE = inspect.unwrap(transpose)


def settle_layouts(nodes: Iterable[Node], stored: Iterable[Symbol]) -> Iterator[Node]:
    """Makes a `stored_product` of each `matmul` whose right side is stored, or its transpose."""
    # For a right operand: the matrix that it is a view of, and the axis of that to contract.
    layouts = {x: (x, 0) for x in stored if len(x.shape) == 2}
    for node in nodes:
        last = node.inputs[-1] if node.inputs else None
        if isinstance(last, Symbol) and last in layouts:
            matrix, axis = layouts[last]
            if _swaps_axes(node):
                layouts[node.outputs[0]] = matrix, 1 - axis
            elif node.op.function is _MATMUL:
                inputs = [node.inputs[0], matrix]
                statics, _ = signature_of(stored_product.function).split((*inputs, axis), {})
                node = dataclasses.replace(node, op=stored_product, statics=statics, inputs=inputs)
        yield node


def _swaps_axes(node: Node) -> bool:
    """Whether a node is the transpose of its operand, which is a matrix."""
    if node.op.function not in (_PERMUTE, _TRANSPOSE):
        return False
    options = signature_of(node.op.function).options(node.statics)
    if node.op.function is _PERMUTE:
        return options["dims"][0] % 2 == 1
    return options["axis_1"] % 2 != options["axis_2"] % 2
