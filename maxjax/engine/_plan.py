"""Runs the passes on a program. It needs types and a `Target`, and no array or device."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from maxjax._ir.program import Kind, Program, Value
from maxjax._kit.target import Target
from maxjax._passes.folding import fold_constants, fold_moves
from maxjax._passes.merging import merge_ranks
from maxjax._passes.outputs import copy_outputs
from maxjax._passes.pruning import prune
from maxjax._passes.selecting import Packing, select_kernels
from maxjax._passes.sharing import share_calls
from maxjax._types.tensor_type import BufferType, TensorType, Type
from maxjax.engine._compiled import Compiled
from maxjax.engine._schedule import Options, Schedule, lay_out
from maxjax.ops._tuned.rules import RULES


class Interface(NamedTuple):
    """A model as its caller sees it. `forms` has the nesting of a module's inputs and results."""

    name: str
    input_types: Sequence[Type]
    output_types: Sequence[TensorType]
    forms: tuple[object, ...] | None = None

    @classmethod
    def of(cls, name: str, program: Program) -> Interface:
        kinds = {Kind.ARGUMENT: TensorType, Kind.BUFFER: BufferType}
        inputs = [kinds[k](x.dtype, x.shape, x.device) for x, k, _ in program.inputs if k in kinds]
        return cls(name, inputs, [TensorType(x.dtype, x.shape, x.device) for x in program.outputs])


@dataclass
class Plan:
    """How a model is loaded and run.

    Attributes:
        folds: The work on weights that is done at load, in order. Its outputs become constants.
        recorded: The program without that work, which is what a file holds.
        tuned: The same with its kernels chosen.
        packings: How the constants that only `tuned` has are made, once the folds have run.
        schedule: The stages of a run.
        why_apart: Why each of its devices has programs of its own, if there are several.
    """

    interface: Interface
    target: Target
    options: Options
    folds: Sequence[tuple[Program, Schedule]]
    recorded: Program
    tuned: Program
    packings: dict[Value, Packing]
    schedule: Schedule
    why_apart: str | None

    @functools.cached_property
    def unmerged(self) -> Schedule:
        """A schedule in which no devices share a program, as JAX's transforms need."""
        if not self.schedule.is_merged:
            return self.schedule
        return lay_out(self.interface.name, self.tuned, self.target, self.options)


def make_plan(
    interface: Interface, program: Program, target: Target, options: Options, may_fold: bool = True
) -> Plan:
    folds: list[tuple[Program, Schedule]] = []

    def take_over(part: Program) -> bool:
        """Sets work aside for the load, unless it calls back into Python, as a custom op may."""
        schedule = lay_out("fold", part, target, Options())
        if any(isinstance(x, Compiled) and x.has_effects() for x in schedule.stages):
            return False
        folds.append((part, schedule))
        return True

    recorded = share_calls(prune(program))
    if may_fold and not target.mesh:  # on a mesh, a result might be whole on every device
        for fold in (fold_moves, fold_constants, fold_moves):  # the last moves what was just folded
            recorded = fold(recorded, take_over)
    tuned, packings = select_kernels(recorded, RULES, target)
    tuned = copy_outputs(tuned)
    reasons: list[str] = []
    if target.processes > 1:
        merged, reasons = tuned, ["it spans processes"] * spans_devices(tuned)
    else:
        merged = merge_ranks(tuned, reasons.append)
    schedule, why_apart = (
        lay_out(interface.name, merged, target, options),
        next(iter(reasons), None),
    )
    return Plan(interface, target, options, folds, recorded, tuned, packings, schedule, why_apart)


def spans_devices(program: Program) -> bool:
    return len({x.device for node in program.nodes for x in (*node.values, *node.outputs)}) > 1
