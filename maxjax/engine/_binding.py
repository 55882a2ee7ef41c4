"""Gives a plan its arrays: places the weights, and does the work on them that the plan asks for."""

import contextlib
import ctypes
import sys
from collections.abc import Hashable, Iterator, Mapping
from typing import cast

import jax

from maxjax._dispatch import eager, mode
from maxjax._dispatch.constants import Constant
from maxjax._ir.program import Kind, Program, Value
from maxjax._kit.body import Data
from maxjax._kit.layouts import UNPACK
from maxjax._kit.target import Target
from maxjax.engine._compiled import Compiled
from maxjax.engine._meshes import mesh_of, spread_over
from maxjax.engine._plan import Interface, Plan, make_plan, spans_devices
from maxjax.engine._schedule import Options, Schedule
from maxjax.ops._tuned.native.library import choose_kernels

Arrays = dict[Value, Data]

_MOST_UNRETURNED = 2**24  # bytes of weights that have been packed, and so freed


class Loading:
    """A program that is planned for this machine, and has not been given its arrays yet."""

    def __init__(
        self,
        interface: Interface,
        program: Program,
        constants: Mapping[Value, Constant],
        options: Options,
    ) -> None:
        meshes = () if spans_devices(program) else (mesh_of(x.value) for x in constants.values())
        mesh = next(filter(None, meshes), None)
        kernels = (None, "its weights are sharded") if mesh else choose_kernels()
        self._program, self._constants = program, constants
        with _at_top_level():
            self.plan = make_plan(
                interface, program, Target(jax.process_count(), mesh, *kernels), options
            )

    @property
    def is_lazy(self) -> bool:
        """Whether some weight has yet to be made, which can then wait until it is needed."""
        return not self.plan.target.mesh and any(x.is_lazy for x in self._constants.values())

    def bind(self) -> tuple[Plan, Arrays]:
        """Returns the plan, and the arrays that its runs read."""
        plan, target = self.plan, self.plan.target
        with _at_top_level():
            if (arrays := _bind(plan, dict(self._constants), target)) is None:
                # It is for a run to raise the error of a failed check, so the work stays there.
                plan = make_plan(
                    plan.interface, self._program, target, plan.options, may_fold=False
                )
                arrays = _bind(plan, dict(self._constants), target)
            assert arrays is not None
            plan.schedule.bind(arrays)
        return plan, arrays


@contextlib.contextmanager
def _at_top_level() -> Iterator[None]:
    with jax.core.eval_context(), jax.enable_x64(True), mode.off_mesh():
        yield


def _bind(plan: Plan, constants: dict[Value, Constant], target: Target) -> Arrays | None:
    def placed(value: Value) -> Data:
        constant = constants[value]
        if target.mesh and mesh_of(constant.value):
            return spread_over(target.mesh, cast(Data, constant.value))
        array = constant.on(value.device)
        return spread_over(target.mesh, array) if target.mesh else array

    for part, schedule in plan.folds:
        if (results := _run_now(schedule, {x.value: placed(x.value) for x in part.inputs})) is None:
            return None
        constants.update(zip(part.outputs, map(Constant, results), strict=True))
        del results  # or they would outlive their packing
    needed = set(plan.tuned.values_of(Kind.WEIGHT, Kind.CONSTANT))
    arrays = {value: placed(value) for value in needed - plan.packings.keys()}
    unreturned = 0
    for value, (weight, statics) in plan.packings.items():
        is_only_use = weight not in needed
        arrays[value] = constants[weight].packed(statics, value.device, is_only_use=is_only_use)
        if (unreturned := unreturned + cast(jax.Array, arrays[value]).nbytes) > _MOST_UNRETURNED:
            _return_freed_memory()
            unreturned = 0
    return arrays


def _return_freed_memory() -> None:
    """glibc keeps what one thread frees for that thread, and XLA packs the weights on others."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _run_now(schedule: Schedule, arrays: Arrays) -> list[Data] | None:
    """Returns the outputs of a program of weights, unless it fails a check."""
    values = schedule.slots(arrays)
    firsts: dict[Hashable, Compiled] = {}  # each layer's shards are cut by the same programs
    for stage in schedule.stages:
        if isinstance(stage, Compiled):
            stage.share_executables(firsts.setdefault(stage.program.work(), stage))
        if (report := stage.run(values, {})) and report.failure():
            return None
    return [values[slot] for slot in schedule.outputs]


def recorded_array(plan: Plan, arrays: Arrays, weight: Value) -> Data:
    """Returns a weight of the plan's recorded program, unpacked if the model holds it packed."""
    if weight in arrays:
        return arrays[weight]
    value, (_, statics) = next(x for x in plan.packings.items() if x[1].weight == weight)
    with jax.core.eval_context():
        return cast(Data, eager.run(UNPACK, statics, [arrays[value]], None, True)[0])
