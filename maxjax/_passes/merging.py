"""Makes one program of a graph whose devices do the same work, with its collectives inside.

    %2 = relu(%0) on cpu:0              %4, %5 = merged(%0, %1), where every rank runs:
    %3 = relu(%1) on cpu:1                  %b = relu(%a)
    %4, %5 = allreduce(%2, %3)              %c = allreduce(%b), over the mesh's axis

A *rank* is a device's position in the collectives. The merged program is written for one rank. Each
of its values stands for a *column*: at most one of the graph's values on each device, as `%b`
stands for `%2` and `%3`. A *lane* is the list of one device's nodes between two collectives. Work
that only one device does runs in a branch that tests the rank.
"""

import dataclasses
import functools
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

import numpy as np

from maxjax._ir.building import make_node
from maxjax._ir.program import Input, Kind, Node, Program, Use, Value
from maxjax._kit.op import Op, Spec, Statics
from maxjax._kit.ranks import BLANK, BY_RANK, IS_RANK, SHARE_CHECKS
from maxjax._kit.roles import Exacts
from maxjax._kit.shapes import is_static
from maxjax._kit.signature import MapsSizes, signature_of
from maxjax._passes.cutting import buffer_states
from maxjax._passes.matching import match
from maxjax._types.arrays import Shaped
from maxjax._types.device import DeviceRef
from maxjax.ops._shared.branching import COND

Column: TypeAlias = tuple[Value | None, ...]

# A rank holds zeros in place of an input that only others have. This is how many bytes may go so.
_MOST_FILLER = 2**20
_FLAG = np.dtype(bool)


@dataclass(frozen=True)
class Merged:
    """A rank's program, and the column behind each of its inputs and outputs."""

    program: Program
    ranks: tuple[DeviceRef, ...]
    inputs: tuple[Column, ...]
    outputs: tuple[Column, ...]

    def map_sizes(self, convert: MapsSizes) -> "Merged":
        return Merged(convert(self.program), self.ranks, *convert((self.inputs, self.outputs)))

    def __str__(self) -> str:
        return f"{len(self.program.nodes)} nodes on {len(self.ranks)} devices"


def _in_a_stage(operands: Exacts, merged: Merged) -> NoReturn:
    raise AssertionError("the engine runs a merged program itself")


@functools.cache
def _merged_op(updates: int) -> Op:
    return Op(_in_a_stage, "merged", updates=updates, spans_devices=True)


class _Unlike(Exception):
    """Raised, with the reason, when the devices cannot share a program."""


def merge_ranks(program: Program, on_refusal: Callable[[str], object]) -> Program:
    """Replaces the nodes of several devices by one node that holds a `Merged`, if that is sound."""
    collectives = [node for node in program.nodes if _is_collective(node)]
    if not collectives:
        if any(node.op.spans_devices for node in program.nodes):
            on_refusal("it has no collective")
        return program
    orders = dict.fromkeys(tuple(x.device for x in node.outputs) for node in collectives)
    ranks = max(
        orders, key=lambda ranks: (len(ranks), all(_on_axis(x, ranks) for x in collectives))
    )
    rounds = [_Round(nodes, ranks) for nodes in _between_collectives(program.nodes)]
    early, late = rounds[0].lone_ends(program, True), rounds[-1].lone_ends(program, False)
    # Work of one device at either end gets a program of its own only if it has to.
    for before, after in (([], []), (early, []), ([], late), (early, late)):
        try:
            node = _Merger(program, ranks, [*before, *after], after).merge(rounds, collectives)
            return dataclasses.replace(program, nodes=(*before, node, *after))
        except _Unlike as unlike:
            reason = str(unlike)
    on_refusal(reason)
    return program


def _is_collective(node: Node) -> bool:
    return node.op.on_axis is not None and len(node.outputs) > 1


def _on_axis(node: Node, ranks: tuple[DeviceRef, ...]) -> tuple[Op, Statics] | None:
    assert node.op.on_axis is not None
    on_axis = functools.partial(node.op.on_axis, ranks)
    return signature_of(node.op.function).call(on_axis, node.statics, node.inputs)


def _between_collectives(nodes: Iterable[Node]) -> list[list[Node]]:
    runs: list[list[Node]] = [[]]
    for node in nodes:
        runs.append([]) if _is_collective(node) else runs[-1].append(node)
    return runs


def _at(node: Node) -> str:
    return f"{node.op.name} at {node.origin}" if node.origin else node.op.name


class _Round:
    """The nodes between two collectives."""

    def __init__(self, nodes: list[Node], ranks: Sequence[DeviceRef]) -> None:
        local = [node for node in nodes if not node.op.spans_devices]
        self.nodes, self.lanes = nodes, [[x for x in local if x.device == d] for d in ranks]
        self.alike = match(self.lanes)
        self.shared = {id(node) for row in self.alike for node in row}

    def lone_ends(self, program: Program, is_start: bool) -> list[Node]:
        """Returns the unshared nodes that can run before all shared nodes, or after them."""
        step, chosen = 1 if is_start else -1, []
        busy: set[DeviceRef] = set()
        tied: set[Value] = set()
        for node in self.nodes[::step]:
            needs, gives = (node.values, node.outputs)[::step]
            is_local = not node.op.spans_devices
            if id(node) in self.shared or (is_local and node.device in busy) or tied & {*needs}:
                busy.update([node.device] * is_local)
                tied.update(gives)
            else:
                chosen.append(node)
        return chosen[::step]


class _Merger:
    def __init__(
        self, program: Program, ranks: tuple[DeviceRef, ...], apart: list[Node], after: list[Node]
    ) -> None:
        self._ranks, self._states = ranks, buffer_states(program)
        self._apart = set(map(id, apart))
        self._span = span = [node for node in program.nodes if id(node) not in self._apart]
        self._check(program)
        self._made = {value for node in span for value in node.outputs}
        self._kept = {*program.outputs, *(last for _, last in program.stores)}
        self._kept.update(value for node in after for value in node.values)
        self._uses = Counter([*self._kept, *(value for node in span for value in node.values)])
        everything = (
            *(input.value for input in program.inputs),
            *(x for n in program.nodes for x in n.outputs),
        )
        self._ids = itertools.count(1 + max(value.id for value in everything))
        self._nodes: list[Node] = []
        self._columns: dict[Value, list[Value | None]] = {}  # behind each value of the rank
        self._inputs: list[Value] = []
        self._stand_ins: dict[Value, Value] = {}

    def _check(self, program: Program) -> None:
        counts = {value for _, value in program.counts}
        for node in self._span:
            for device in {x.device for x in (*node.values, *node.outputs)} - {*self._ranks}:
                raise _Unlike(f"{_at(node)} uses {device}, which is not in every collective")
            if node.op.has_effect:
                raise _Unlike(f"{_at(node)} prints")
            if not counts.isdisjoint(node.outputs):
                raise _Unlike(f"{_at(node)} gives a size that depends on data")

    def merge(self, rounds: Sequence[_Round], collectives: Sequence[Node]) -> Node:
        # Whole columns first, or a use on one device would split one.
        for row in (row for part in rounds for row in part.alike):
            for uses in zip(*(node.inputs for node in row), strict=True):
                self._take_inputs(uses)
        for number, part in enumerate(rounds):
            self._add_round(part)
            if number < len(collectives):
                self._add_exchange(collectives[number])
        return self._finish()

    def _stores(self, node: Node) -> bool:
        return any(x in self._states for x in node.inputs[: node.op.updates])

    def _new(self, like: Shaped) -> Value:
        value = Value(next(self._ids), like.shape, like.dtype, self._ranks[0])
        self._columns[value] = [None] * len(self._ranks)
        return value

    def _bind(self, stand_in: Value, values: Iterable[Value]) -> None:
        for value in values:
            self._stand_ins[value] = stand_in
            self._columns[stand_in][self._ranks.index(value.device)] = value

    def _add(self, node: Node) -> tuple[Value, ...]:
        self._nodes.append(node)
        return node.outputs

    def _call(
        self, op: Op, *args: object, gives: Iterable[Shaped], origin: str = ""
    ) -> tuple[Value, ...]:
        return self._add(make_node(op, args, map(self._new, gives), origin))

    def _take_inputs(self, uses: Sequence[Use]) -> None:
        known = self._made, self._stand_ins
        new = [x for x in uses if isinstance(x, Value) and not any(x in part for part in known)]
        if new:
            self._inputs.append(self._new(new[0]))
            self._bind(self._inputs[-1], new)

    def _operand(self, uses: Sequence[Use]) -> Use:
        """Returns the merged value that holds, on each rank, that rank's item of `uses`.

        Given a single use, the result is right only on the rank that the use is on.
        """
        self._take_inputs(uses)
        each = [self._stand_ins[x] if isinstance(x, Value) else x for x in uses]
        distinct = list(dict.fromkeys(each))
        if len(distinct) == 1:
            return distinct[0]
        picks = tuple(map(distinct.index, each))
        return self._call(BY_RANK, distinct, picks, gives=distinct[:1])[0]

    def _is_ready(self, node: Node) -> bool:
        return all(x in self._stand_ins or x not in self._made for x in node.values)

    def _add_round(self, part: _Round) -> None:
        def within(nodes: Iterable[Node]) -> deque[Node]:
            return deque(node for node in nodes if id(node) not in self._apart)

        lanes, alike = list(map(within, part.lanes)), deque(part.alike)
        transfers = within(node for node in part.nodes if node.op.spans_devices)
        while transfers or any(lanes):
            count = len(self._nodes)
            for node in list(filter(self._is_ready, transfers)):
                self._add_exchange(node)
                transfers.remove(node)
            for rank, lane in enumerate(lanes):
                self._add_lone(rank, lane, part.shared)
            while alike and all(
                lane[0] is node and self._is_ready(node)
                for lane, node in zip(lanes, alike[0], strict=True)
            ):
                self._add_alike(alike.popleft())
                for lane in lanes:
                    lane.popleft()
            if count == len(self._nodes):
                raise _Unlike(f"the devices take turns, from {_at(alike[0][0])}")

    def _add_alike(self, row: Sequence[Node]) -> None:
        first = row[0]
        if self._stores(first):
            self._call(SHARE_CHECKS, gives=[Spec((0,), _FLAG)])
        inputs = tuple(map(self._operand, zip(*(node.inputs for node in row), strict=True)))
        outputs = tuple(map(self._new, first.outputs))
        results = self._add(dataclasses.replace(first, inputs=inputs, outputs=outputs))
        for result, *values in zip(results, *(node.outputs for node in row), strict=True):
            self._bind(result, values)

    def _add_lone(self, rank: int, lane: deque[Node], shared: set[int]) -> None:
        """Moves a lane's next unshared nodes, as far as their operands are ready, into a branch."""
        nodes: list[Node] = []
        made: dict[Value, None] = {}
        while lane and id(lane[0]) not in shared:
            if not all(
                x in made or x in self._stand_ins or x not in self._made for x in lane[0].values
            ):
                break
            if self._stores(lane[0]):
                raise _Unlike(f"only {lane[0].device} makes the store of {_at(lane[0])}")
            made.update(dict.fromkeys(lane[0].outputs))
            nodes.append(lane.popleft())
        if not nodes:
            return
        inner = Counter(value for node in nodes for value in node.values)
        needs = [value for value in inner if value not in made]
        gives = tuple(value for value in made if self._uses[value] > inner[value])
        inputs = tuple(Input(value, Kind.CAPTURED) for value in needs)
        blanks = tuple(make_node(BLANK, (x.shape, x.dtype), [x]) for x in gives)
        branches = Program(inputs, tuple(nodes), gives), Program(inputs, blanks, gives)
        operands = [self._operand([value]) for value in needs]
        (is_rank,) = self._call(IS_RANK, rank, gives=[Spec((), _FLAG)])
        types = [*(x.type for x in gives), Spec((0,), _FLAG)]
        results = self._call(
            COND, [], operands, is_rank, *branches, None, gives=types, origin=nodes[0].origin
        )
        for result, value in zip(results, gives, strict=False):
            self._bind(result, [value])

    def _add_exchange(self, node: Node) -> None:
        call = _on_axis(node, self._ranks)
        if call is None or any(
            len({x.shape for x in xs}) > 1 for xs in (node.inputs, node.outputs)
        ):
            raise _Unlike(f"{_at(node)} is not over all the devices, in order and in equal parts")
        operand = self._operand(list(dict.fromkeys(node.inputs)))
        result = self._new(node.outputs[0])
        self._add(Node(*call, (operand,), (result,), node.origin))
        self._bind(result, node.outputs)

    def _finish(self) -> Node:
        def only_kept(column: Iterable[Value | None]) -> Column:
            return tuple(x if x in self._kept and x in self._made else None for x in column)

        inputs = {x: tuple(self._columns[x]) for x in self._inputs}
        outputs = {x: kept for x, all_ in self._columns.items() if any(kept := only_kept(all_))}
        partial = [x for x, column in inputs.items() if None in column]
        if sum(map(_bytes, partial)) > _MOST_FILLER:
            largest = next(filter(None, inputs[max(partial, key=_bytes)]))
            user = next(node for node in self._span if largest in node.inputs)
            raise _Unlike(f"the devices do different work, such as {_at(user)} on {user.device}")
        stores = self._first_and_last_states()

        def kind(column: Column) -> Kind:
            is_free = all(x in stores and x not in self._kept for x in column)
            return Kind.BUFFER if is_free else Kind.ARGUMENT

        declared = tuple(Input(x, kind(column)) for x, column in inputs.items())
        program = Program(declared, tuple(self._nodes), tuple(outputs))
        merged = Merged(program, self._ranks, tuple(inputs.values()), tuple(outputs.values()))
        taken, given = (
            tuple(dict.fromkeys([*first, *filter(None, itertools.chain(*columns))]))
            for first, columns in ((stores, merged.inputs), (stores.values(), merged.outputs))
        )
        return make_node(_merged_op(len(stores)), (taken, merged), given)

    def _first_and_last_states(self) -> dict[Value, Value]:
        first_of: dict[Value, Value] = {}
        for node in filter(self._stores, self._span):
            for old, new in zip(node.values[: node.op.updates], node.outputs, strict=False):
                first_of[new] = first_of.pop(old, old)
        return {first: last for last, first in first_of.items() if last in self._kept}


def _bytes(value: Value) -> int:
    return math.prod(size for size in value.shape if is_static(size)) * value.dtype.itemsize
