"""Turns a model's one program into a form that needs no source: StableHLO over named dims."""

from typing import Any

import jax

from maxjax._kit.checks import Check
from maxjax._kit.packed import Packed, pack
from maxjax._types.dim import Length, evaluate, names_in
from maxjax.engine._compiled import Compiled
from maxjax.engine._plan import Plan
from maxjax.engine._saving.constraints import Assumptions
from maxjax.engine._saving.exporting import export_under, with_assumptions
from maxjax.engine._saving.v1_file import SavedModel
from maxjax.engine._saving.v1_restore import SavedProgram, as_dtype
from maxjax.engine._stages import Counting
from maxjax.errors import CompileError

_RANDOM_STATE = jax.ShapeDtypeStruct([2], "uint32")  # the only hidden input that there is


def export(plan: Plan) -> SavedModel:
    model, stage = plan.interface, _only_stage(plan)
    if isinstance(stage, SavedProgram):
        return stage.saved
    sizes: list[Length] = [dim for type in model.input_types for dim in type.shape]
    names = names_in(sizes)
    for node in stage.program.walk():
        if node.op.has_effect:
            raise CompileError(
                "the graph prints, which calls back into Python, so version 1 cannot hold it.\n"
                f"Remove the call at {node.origin}."
            )
        sizes += [size for value in node.outputs for size in value.shape]
    return with_assumptions(
        names, sizes, lambda assumptions: _export_under(assumptions, plan, stage)
    )


def _only_stage(plan: Plan) -> Compiled:
    for stage in plan.stages:
        if isinstance(stage, Counting):
            raise CompileError(
                f"the size {stage.name} depends on data, so the graph is not one program and "
                "version 1 cannot hold it.\nSave it in version 2."
            )
    programs = [stage for stage in plan.stages if isinstance(stage, Compiled)]
    if len(plan.stages) > 1 or len(plan.stages) > len(programs) or plan.unmerged:
        raise CompileError(
            "the graph spans devices, so it is not one program and cannot be saved in version 1.\n"
            "Save it in version 2."
        )
    if not programs:
        raise CompileError("the graph has no output and makes no store: there is nothing to save.")
    return programs[0]


def _export_under(assumptions: Assumptions, plan: Plan, program: Compiled) -> SavedModel:
    model = plan.interface
    count = len(model.input_types)
    hidden = [] if plan.random_state is None else [plan.random_state]
    written = sorted(set(plan.states.values()))
    weight_slots = [slot for slot in program.inputs if slot >= count and slot not in hidden]
    weights = [plan.constants[slot] for slot in weight_slots]
    slots = [*range(count), *weight_slots, *hidden]
    finals = {plan.states[slot]: slot for slot in program.outputs if slot in plan.states}
    run = program.function(assumptions.dims)
    checks: list[Check] = []

    def flat(*arguments: Any) -> list[Any]:
        values = dict(zip(slots, arguments, strict=True))
        for position in written:
            dtype = model.input_types[position].dtype.dtype
            if values[position].dtype != dtype:
                values[position] = Packed(values[position], dtype)
        results, report = run(*map(values.__getitem__, program.inputs))
        values.update(zip(program.outputs, results, strict=True))
        checks[:] = report.checks if report else ()
        return [
            *(values[slot] for slot in plan.outputs),
            *(as_dtype(values[finals[i]], arguments[i].dtype) for i in written),
            *([report.status] if report else []),
        ]

    flat.__name__ = program.name
    with jax.enable_x64(True):
        specs = [
            jax.ShapeDtypeStruct([evaluate(d, assumptions.dims) for d in t.shape], t.dtype.dtype)
            for t in model.input_types
        ]
        for position in written:
            (specs[position],) = jax.tree.leaves(jax.eval_shape(pack, specs[position]))
        specs += [jax.ShapeDtypeStruct(weight.shape, weight.dtype) for weight in weights]
        specs += [_RANDOM_STATE] * len(hidden)
    exported = export_under(flat, specs)
    return SavedModel(
        name=model.name,
        input_types=model.input_types,
        output_types=model.output_types,
        written=written,
        constraints=assumptions.constraints,
        checks=[c._replace(message=assumptions.reworded(c.message, "{%s}")) for c in checks],
        draws=bool(hidden),
        program=exported,
        weights=weights,
    )
