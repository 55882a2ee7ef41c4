"""`Rule`: how a chain of nodes is replaced by a faster one. `_passes/selecting.py` applies them."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from maxjax._ir.building import Builder
from maxjax._ir.program import Node, Use, Value
from maxjax._kit.body import as_list
from maxjax._kit.inference import infer
from maxjax._kit.layouts import PACK, Layout
from maxjax._kit.op import Op, Spec
from maxjax._kit.target import Target
from maxjax._kit.traits import Arguments, View

# An op, or the public function that calls it.
OpLike: TypeAlias = Op | Callable[..., object]


class Rule(NamedTuple):
    """A faster op, and the nodes whose place it may take.

    Attributes:
        last: The ops that a chain may end with.
        pattern: Takes a `Site`, and then the arguments of such a node by name. It returns the
            kernel's arguments by name, or None if the kernel does not suit them.
        kernel: Gives results of the same types as the node. It needs no id, since no file holds it.
    """

    last: Sequence[OpLike]
    pattern: Callable[..., Arguments | None]
    kernel: Op


def body_of(op: OpLike) -> Callable[..., object]:
    return op.function if isinstance(op, Op) else inspect.unwrap(op)


class Weight(NamedTuple):
    """An array that is the same in every run, as it lies in memory."""

    value: Value
    is_transposed: bool  # the node reads the transpose of this matrix


@dataclass
class Site:
    """What a pattern can see of the program before a node."""

    node: Node
    target: Target
    builder: Builder
    weights: Collection[Value]
    uses: Counter[Use]
    packs: dict[tuple[Value, Layout, int], Value]

    def made_by(self, x: object, *ops: OpLike) -> Arguments | None:
        """Returns the arguments of the node that gives `x`, if it is one of these ops.

        Nothing else may read `x`, or that node's work would be done twice.
        """
        if not (isinstance(x, Value) and self.uses[x] == 1):
            return None
        source = self.builder.source(x)
        is_match = isinstance(source, Node) and source.op.function in map(body_of, ops)
        return source.arguments if isinstance(source, Node) and is_match else None

    def weight(self, x: object) -> Weight | None:
        """Returns the weight that `x` is, or is the transpose of."""
        is_transposed = False
        while isinstance(x, Value) and x not in self.weights:
            if not (isinstance(source := self.builder.source(x), Node) and _transposes(source)):
                return None
            x, is_transposed = source.values[0], not is_transposed
        return Weight(x, is_transposed) if isinstance(x, Value) else None

    def packed(self, weight: Value, layout: Layout, stacked_axes: int = 0) -> Value:
        """Returns a weight in another layout, which is made once, when the model is loaded."""
        if (key := (weight, layout, stacked_axes)) not in self.packs:
            (self.packs[key],) = self.builder.call(PACK, *key, origin=self.node.origin)
        return self.packs[key]


def _transposes(node: Node) -> bool:
    if not isinstance(node.op.axes, View) or [len(x.shape) for x in node.values] != [2]:
        return False
    oblong = Spec((2, 3), node.values[0].dtype)
    return as_list(infer(node.op, node.statics, (oblong,), True))[0].shape == (3, 2)
