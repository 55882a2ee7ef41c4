"""`Rule`: how a chain of nodes is replaced by a faster one. `_passes/selecting.py` applies them."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from maxjax._ir.building import Builder
from maxjax._ir.program import Input, Node, Use, Value
from maxjax._kit.body import as_list
from maxjax._kit.inference import infer
from maxjax._kit.layouts import PACK, Layout
from maxjax._kit.op import Op, Spec
from maxjax._kit.signature import dims_in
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
    """What a pattern can see of the program before a node.

    Attributes:
        layouts: Those that some node, perhaps a later one, is known to have a weight packed in.
    """

    node: Node
    target: Target
    builder: Builder
    weights: Collection[Value]
    uses: Counter[Use]
    packs: dict[tuple[Value, Layout, int], Value]
    layouts: Mapping[Use, Layout]

    def made_by(self, x: object, *ops: OpLike) -> Arguments | None:
        """Returns the arguments of the node that gives `x`, if it is one of these ops.

        Nothing else may read `x`, or that node's work would be done twice.
        """
        if not (isinstance(x, Value) and self.uses[x] == 1):
            return None
        source = self.builder.source(x)
        is_match = isinstance(source, Node) and source.op.function in map(body_of, ops)
        return source.arguments if isinstance(source, Node) and is_match else None

    def viewed(self, x: Use) -> tuple[Use, tuple[int | None, ...]]:
        """Returns the array that `x` is a view of, and which of its axes each of `x`'s is.

        An axis of size 1 may be any, so it has None.
        """
        views: list[Node] = []
        while isinstance(x, Value) and _is_view(source := self.builder.source(x)):
            assert isinstance(source, Node)
            views.append(source)
            x = source.inputs[0]
        sizes = [1 if size == 1 else 2 + axis for axis, size in enumerate(x.shape)]
        probe = Spec(tuple(sizes), x.dtype)  # its axes can be told apart by their sizes
        for node in reversed(views):
            probe = as_list(infer(node.op, node.statics, (probe,), True))[0]
        return x, tuple(None if size == 1 else int(size) - 2 for size in probe.shape)

    def weight(self, x: Use) -> Weight | None:
        """Returns the weight that `x` is, or is the transpose of."""
        source, axes = self.viewed(x)
        if not (isinstance(source, Value) and source in self.weights):
            return None
        if source.shape == x.shape and all(axis in (i, None) for i, axis in enumerate(axes)):
            return Weight(source, False)
        return Weight(source, True) if len(source.shape) == len(axes) == 2 else None

    def packed(self, weight: Value, layout: Layout, stacked_axes: int = 0) -> Value:
        """Returns a weight in another layout, which is made once, when the model is loaded."""
        if (key := (weight, layout, stacked_axes)) not in self.packs:
            (self.packs[key],) = self.builder.call(PACK, *key, origin=self.node.origin)
        return self.packs[key]


def _is_view(source: Input | Node) -> bool:
    if not isinstance(source, Node) or source.op.spans_devices or dims_in(source.statics):
        return False
    return isinstance(source.op.axes, View) and len(source.inputs) == len(source.outputs) == 1
