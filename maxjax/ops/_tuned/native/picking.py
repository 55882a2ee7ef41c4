"""Computes the end of a step for each row's last token alone, if nothing reads the others.

%2 = product(%1, ...)                   %2 = last_of_each_row(%0, %1)
%3 = last_of_each_row(%0, %2)           %3 = product(%2, ...)
"""

import dataclasses
from collections import Counter
from typing import cast

from maxjax._ir.program import Node, Use, Value
from maxjax._ir.rules import Rule, Site
from maxjax._kit.moving import copy
from maxjax._kit.op import ops_by_id
from maxjax._kit.traits import Arguments
from maxjax.ops._tuned.native.products import PRODUCT
from maxjax.ops._tuned.native.rows import NORM
from maxjax.ops.caching import last_of_each_row

_LAST = ops_by_id[last_of_each_row.__name__]


def _works_by_token(node: object) -> bool:
    """Whether a node makes each token's row of that token's rows, and of arrays that have none."""
    if not (isinstance(node, Node) and node.op in (PRODUCT, NORM)):
        return False
    is_convolution = getattr(node.attrs.get("product"), "plan", None) is not None
    shape, rows = node.outputs[0].shape, [x for x in node.inputs if len(x.shape) > 1]
    if node.op is PRODUCT:
        rows.remove(node.inputs[1])  # the packed weight
    return len(shape) == 3 and not is_convolution and all(x.shape[:-1] == shape[:-1] for x in rows)


def _of_last_tokens(site: Site, span: Use, x: Use) -> Arguments | None:
    movable: dict[Use, Node] = {}
    reads = Counter[Use]()

    def visit(value: Use) -> None:
        reads[value] += 1
        is_last_read = isinstance(value, Value) and reads[value] == site.uses[value]
        if is_last_read and _works_by_token(node := site.builder.source(cast(Value, value))):
            movable[value] = cast(Node, node)
            for operand in movable[value].inputs:
                visit(operand)

    visit(x)
    picked: dict[Use, Use] = {}

    def pick(value: Use) -> Use:
        if value not in picked and (node := movable.get(value)):
            packed = node.inputs[1] if node.op is PRODUCT else None
            inputs = [y if y == packed or len(y.shape) < 2 else pick(y) for y in node.inputs]
            arguments = dataclasses.replace(node, inputs=tuple(inputs)).arguments
            (picked[value],) = site.builder.call(node.op, origin=node.origin, **arguments)
        elif value not in picked:
            (picked[value],) = site.builder.call(_LAST, span, value, origin=site.node.origin)
        return picked[value]

    return {"x": pick(x)} if movable else None


RULES = [Rule([last_of_each_row], _of_last_tokens, copy)]
