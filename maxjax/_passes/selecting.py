"""Replaces chains of nodes by faster kernels. Nothing else in the compiler does.

Before, and after the rule for a softmax that is multiplied by values:

    %2 = softmax(%0, axis=-1)
    %3 = matmul(%2, %1)                 %3 = softmax_matmul(%0, %1)

Nodes are offered in order, so a rule may go on from the kernel that an earlier one chose.
"""

import collections
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, cast

from maxjax._ir.building import Builder, rewrite
from maxjax._ir.program import Input, Kind, Node, Program, Use, Value
from maxjax._ir.rules import Rule, Site, body_of
from maxjax._kit.layouts import PACK, Layout
from maxjax._kit.op import Statics
from maxjax._kit.target import Target
from maxjax._passes.pruning import prune


class Packing(NamedTuple):
    """How an input of the tuned program is made from a weight: by `PACK`, with these statics."""

    weight: Value
    statics: Statics


def select_kernels(
    program: Program, rules: Sequence[Rule], target: Target
) -> tuple[Program, dict[Value, Packing]]:
    """Returns the tuned program, and how each of its new constants is to be made at load."""
    weights = set(program.values_of(Kind.WEIGHT, Kind.CONSTANT))
    selector = _Selector(rules, target)
    tuned = selector.select(program, weights, {})
    # A weight that is also read as it is would be held twice. Its readers get a second offer.
    layouts = {x.inputs[0]: cast(Layout, x.attrs["layout"]) for x in tuned.nodes if x.op is PACK}
    if any(x in layouts for node in tuned.nodes if node.op is not PACK for x in node.values):
        tuned = selector.select(program, weights, layouts)
    packs = {x.outputs[0]: Packing(x.values[0], x.statics) for x in tuned.nodes if x.op is PACK}
    inputs = (*tuned.inputs, *(Input(value, Kind.CONSTANT) for value in packs))
    nodes = tuple(node for node in tuned.nodes if node.op is not PACK)
    return prune(dataclasses.replace(tuned, inputs=inputs, nodes=nodes)), packs


class _Selector:
    def __init__(self, rules: Sequence[Rule], target: Target) -> None:
        self._target = target
        self._rules: dict[Callable[..., object], list[Rule]] = {}
        for rule in rules:
            for op in rule.last:
                self._rules.setdefault(body_of(op), []).append(rule)

    def select(
        self, program: Program, weights: Collection[Value], layouts: Mapping[Use, Layout]
    ) -> Program:
        uses = collections.Counter[Use](x for node in program.nodes for x in node.values)
        uses.update([*program.outputs, *(x for _, x in (*program.stores, *program.counts))])
        packs: dict[tuple[Value, Layout, int], Value] = {}

        def offer(builder: Builder, node: Node) -> Sequence[Value] | None:
            site = Site(node, self._target, builder, weights, uses, packs, layouts)
            if node.programs:
                return builder.keep(self._within(site))
            for rule in self._rules.get(node.op.function, ()):
                if (arguments := rule.pattern(site, **node.arguments)) is not None:
                    results = builder.call(rule.kernel, origin=node.origin, **arguments)
                    for new, old in zip(results, node.outputs, strict=True):
                        assert new.type == old.type, f"{rule.kernel.name} changes a type"
                        uses[new] = uses[old]
                    return results
            return None

        return prune(rewrite(program, offer, is_deep=False))

    def _within(self, site: Site) -> Node:
        """Tunes a node's branches or loop bodies, and hands them their weights ready packed."""
        node = site.node
        found = {i: site.weight(node.inputs[i]) for i in node.op.unchanged(**node.arguments)}
        weights = {i: x.value for i, x in found.items() if x and not x.is_transposed}
        places = set(weights)
        while True:
            bodies = [
                self.select(x, {x.inputs[i].value for i in places}, {}) for x in node.programs
            ]
            readings = {i: {x for body in bodies for x in _readings(body, i)} for i in places}
            # A weight comes in once, so all its readers must want the same form of it.
            if not (disputed := {i for i in places if len(readings[i]) > 1}):
                break
            places -= disputed
        inputs = list(node.inputs)
        for place in sorted(places):
            if pack := next(iter(readings[place]), None):
                (_, layout, _), weight = pack, weights[place]
                assert isinstance(layout, Layout)
                packed = site.packed(weight, layout, len(weight.shape) - len(layout.shape))
                inputs[place] = packed
                bodies = [_taking_packed(body, place, weight, packed) for body in bodies]
        tuned = iter(bodies)
        statics = tuple(next(tuned) if type(x) is Program else x for x in node.statics)
        return dataclasses.replace(node, statics=statics, inputs=tuple(inputs))


def _readings(body: Program, place: int) -> set[Statics | None]:
    """Returns the statics of each `PACK` of a body's input, and None if it is read as it is."""
    value = body.inputs[place].value
    found = {x.statics if x.op is PACK else None for x in body.nodes if value in x.values}
    return found | ({None} if value in body.outputs else set())


def _taking_packed(body: Program, place: int, weight: Value, packed: Value) -> Program:
    """Makes a body take as an input what it packed itself. `weight` and `packed` are the node's."""
    old = body.inputs[place].value
    packs = [node for node in body.nodes if old in node.values]
    unread = old._replace(shape=packed.shape[len(weight.shape) - len(old.shape) :])
    new = Input(
        packs[0].outputs[0] if packs else unread._replace(dtype=packed.dtype), Kind.CAPTURED
    )
    inputs = (*body.inputs[:place], new, *body.inputs[place + 1 :])
    nodes = tuple(node for node in body.nodes if old not in node.values)
    return dataclasses.replace(body, inputs=inputs, nodes=nodes)
