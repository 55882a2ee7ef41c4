"""Runs the passes on a program, and lays out its stages and the slots that they share."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax

from maxjax._dispatch import mode
from maxjax._ir.program import Kind, Node, Program, Value
from maxjax._kit.body import Data
from maxjax._passes.cutting import Count, buffer_states, cut, used_by
from maxjax._passes.folding import Precompute, fold_constants, fold_moves
from maxjax._passes.layouts import settle_layouts
from maxjax._passes.outputs import copy_outputs
from maxjax._passes.pruning import prune
from maxjax._passes.repacking import repack_weights
from maxjax._types.tensor_type import TensorType, Type
from maxjax.engine._buckets import Buckets
from maxjax.engine._compiled import Compiled
from maxjax.engine._stages import Counting, Exchange, Slots, Stage
from maxjax.engine._weights import place
from maxjax.graph._recorder import Constant


def passes(precompute: Precompute) -> list[Callable[[Program], Program]]:
    return [
        prune,
        functools.partial(fold_moves, precompute=precompute),
        functools.partial(fold_constants, precompute=precompute),
        functools.partial(fold_moves, precompute=precompute),  # of what was just folded
        functools.partial(repack_weights, precompute=precompute),
        settle_layouts,
        copy_outputs,
    ]


class Interface(NamedTuple):
    """A model as its caller sees it."""

    name: str
    input_types: Sequence[Type]
    output_types: Sequence[TensorType]


@dataclass
class Plan:
    """All that a run needs. The first slots are the arguments.

    Attributes:
        constants: The slots as each run starts: weights and constants, and None elsewhere.
        random_state: The slot that starts as the process's random state, if the program draws.
        states: For each slot that holds a written buffer at some point, that argument's position.
        released: For each stage, the slots that nothing after it needs.
    """

    interface: Interface
    constants: Slots
    random_state: int | None
    stages: Sequence[Stage]
    outputs: Sequence[int]
    states: dict[int, int]
    released: Sequence[Sequence[int]]


def make_plan(
    interface: Interface,
    program: Program,
    sources: dict[Value, Constant],
    check_indices: bool,
    buckets: Buckets,
) -> Plan:
    """Compiles a program, whose weights and constants are in `sources`."""
    arrays: dict[Value, Data] = {}

    def lay_out(interface: Interface, program: Program, check_indices: bool) -> Plan:
        for value in program.values_of(Kind.WEIGHT, Kind.CONSTANT):
            if value not in arrays:
                arrays[value] = place(sources[value], value.device)
        return _lay_out(interface, program, arrays, check_indices)

    def precompute(part: Program) -> bool:
        results = _run_now(lay_out(Interface("fold", (), ()), part, check_indices=True))
        arrays.update(zip(part.outputs, results or (), strict=False))
        return results is not None

    with jax.core.eval_context():
        for run_pass in passes(precompute):
            program = run_pass(program)
        plan = lay_out(interface, program, check_indices)
    for stage in plan.stages:
        if isinstance(stage, Compiled) and buckets.are_on:
            stage.buckets = buckets
    return plan


def _run_now(plan: Plan) -> list[Data] | None:
    """Returns a plan's outputs, unless it prints, calls back or fails a check."""
    values = plan.constants.copy()
    with jax.enable_x64(True), mode.off_mesh():
        for stage in plan.stages:
            if isinstance(stage, Compiled) and stage.has_effects(values):
                return None
            if (report := stage.run(values, {})) and report.failure():
                return None
    return [values[slot] for slot in plan.outputs]


def _lay_out(
    interface: Interface, program: Program, arrays: dict[Value, Data], check_indices: bool
) -> Plan:
    name = re.sub(r"\W", "_", interface.name, flags=re.ASCII)
    arguments = program.values_of(Kind.ARGUMENT, Kind.BUFFER)
    slots = {value: slot for slot, value in enumerate(arguments)}

    def slots_of(values: Iterable[Value]) -> list[int]:
        return [slots.setdefault(value, len(slots)) for value in values]

    parts = cut(program)
    stages: list[Stage] = []
    for part in parts:
        inputs = slots_of(used_by(part))
        if isinstance(part, Count):
            stages.append(Counting(part.name, inputs[0]))
        elif isinstance(part, Node):
            stages.append(Exchange(part, inputs, slots_of(part.outputs)))
        else:
            ends = inputs, slots_of(part.outputs)
            stages.append(Compiled(name, part, part.nodes[0].device, *ends, check_indices))
    outputs = slots_of(program.outputs)
    known = {value: arrays[value] for value in program.values_of(Kind.WEIGHT, Kind.CONSTANT)}
    released: list[list[int]] = [[] for _ in parts]
    for value, number in {x: n for n, part in enumerate(parts) for x in used_by(part)}.items():
        if value not in known and value not in program.outputs:
            released[number].append(slots[value])
    return Plan(
        interface,
        constants=[known.get(value) for value in slots],
        random_state=next(map(slots.get, program.values_of(Kind.RANDOM_STATE)), None),
        stages=stages,
        outputs=outputs,
        states={
            slots[state]: slots[buffer]
            for state, buffer in buffer_states(program).items()
            if state in slots and buffer in arguments
        },
        released=released,
    )
