"""Runs the passes on a program, and lays out its stages and the slots that they share."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
from jax.sharding import Mesh

from maxjax._dispatch import mode
from maxjax._ir.program import Kind, Program, Value
from maxjax._kit.body import Data
from maxjax._passes.cutting import Count, buffer_states, cut, used_by
from maxjax._passes.folding import Precompute, fold_constants, fold_moves
from maxjax._passes.layouts import settle_layouts
from maxjax._passes.merging import Merged, merge_ranks
from maxjax._passes.outputs import copy_outputs
from maxjax._passes.pairing import join_pairs
from maxjax._passes.pruning import prune
from maxjax._passes.repacking import repack_weights
from maxjax._types.tensor_type import BufferType, TensorType, Type
from maxjax.engine._buckets import Buckets
from maxjax.engine._compiled import Compiled
from maxjax.engine._meshes import Partitioned, Ranked, mesh_of, spread_over
from maxjax.engine._source import Source
from maxjax.engine._stages import Counting, Exchange, Slots, Stage
from maxjax.engine._weights import place
from maxjax.graph._recorder import Constant


def passes(precompute: Precompute) -> list[Callable[[Program], Program]]:
    return [
        prune,
        functools.partial(fold_moves, precompute=precompute),
        functools.partial(fold_constants, precompute=precompute),
        functools.partial(fold_moves, precompute=precompute),  # of what was just folded
        join_pairs,
        settle_layouts,
        functools.partial(repack_weights, precompute=precompute),
        copy_outputs,
    ]


class Interface(NamedTuple):
    """A model as its caller sees it. `forms` has the nesting of a module's inputs and results."""

    name: str
    input_types: Sequence[Type]
    output_types: Sequence[TensorType]
    forms: tuple[Any, ...] | None = None

    @classmethod
    def of(cls, name: str, program: Program) -> Interface:
        kinds = {Kind.ARGUMENT: TensorType, Kind.BUFFER: BufferType}
        inputs = [kinds[k](x.dtype, x.shape, x.device) for x, k, _ in program.inputs if k in kinds]
        return cls(name, inputs, [TensorType(x.dtype, x.shape, x.device) for x in program.outputs])


@dataclass
class Plan:
    """All that a run needs. The first slots are the arguments.

    Attributes:
        constants: The slots as each run starts: weights and constants, and None elsewhere.
        random_state: The slot that starts as the process's random state, if the program draws.
        states: For each slot that holds a written buffer at some point, that argument's position.
        released: For each stage, the slots that nothing after it needs.
        why_apart: Why each of its devices has programs of its own, if there are several.
        unmerged: If they share one, makes the plan in which they do not, for JAX's transforms.
    """

    interface: Interface
    constants: Slots
    random_state: int | None
    stages: Sequence[Stage]
    outputs: Sequence[int]
    states: dict[int, int]
    released: Sequence[Sequence[int]]
    source: Source[Options] | None = None
    takes_sharded: bool = False
    why_apart: str | None = None
    unmerged: Callable[[], Plan] | None = None


class Options(NamedTuple):
    check_indices: bool = True
    buckets: Buckets | None = None
    mesh: Mesh | None = None  # that of the weights, if they are sharded


def make_plan(
    interface: Interface, program: Program, sources: dict[Value, Constant], options: Options
) -> Plan:
    """Compiles a program, whose weights and constants are in `sources`."""
    arrays: dict[Value, Data] = {}
    meshes = () if _spans_devices(program) else map(mesh_of, sources.values())
    mesh = next(filter(None, meshes), None)

    def arrays_of(program: Program) -> dict[Value, Data]:
        known = program.values_of(Kind.WEIGHT, Kind.CONSTANT)
        for value in (value for value in known if value not in arrays):
            x = sources[value]
            array = cast(Data, x) if mesh and mesh_of(x) else place(x, value.device)
            arrays[value] = spread_over(mesh, array) if mesh else array
        return {value: arrays[value] for value in known}

    def precompute(part: Program) -> bool:
        if mesh:  # a result might be whole on every device
            return False
        results = _run_now(_lay_out(Interface("fold", (), ()), part, arrays_of(part), Options()))
        arrays.update(zip(part.outputs, results or (), strict=False))
        return results is not None

    with jax.core.eval_context(), jax.enable_x64(True), mode.off_mesh():
        final = functools.reduce(lambda x, run_pass: run_pass(x), passes(precompute), program)
        known, options = arrays_of(final), options._replace(mesh=mesh)
        plan = _merged_plan(interface, final, known, options)
    plan.source = Source(program, sources, final, known, options)
    return plan


def _spans_devices(program: Program) -> bool:
    return len({x.device for node in program.nodes for x in (*node.values, *node.outputs)}) > 1


def _merged_plan(
    interface: Interface, program: Program, known: dict[Value, Data], options: Options
) -> Plan:
    reasons: list[str] = []
    if jax.process_count() > 1:
        merged, reasons = program, ["it spans processes"] * _spans_devices(program)
    else:
        merged = merge_ranks(program, reasons.append)
    plan = _lay_out(interface, merged, known, options)
    plan.why_apart = reasons[0] if reasons else None
    if merged is not program:
        plan.unmerged = functools.cache(lambda: _lay_out(interface, program, known, options))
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
    interface: Interface, program: Program, known: dict[Value, Data], options: Options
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
            continue
        ends, checks = (inputs, slots_of(part.outputs)), options.check_indices
        if isinstance(part, Program) and options.mesh:
            stages.append(Partitioned(name, part, *ends, checks, options.mesh, known))
        elif isinstance(part, Program):
            stages.append(Compiled(name, part, part.nodes[0].device, *ends, checks))
        elif isinstance(merged := part.statics[-1], Merged):
            stages.append(Ranked(name, merged, slots.__getitem__, known, checks))
        else:
            stages.append(Exchange(part, *ends))
        if isinstance(stages[-1], Compiled):
            stages[-1].buckets = options.buckets
    outputs = slots_of(program.outputs)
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
        takes_sharded=options.mesh is not None,
    )
