"""Lays a program out as stages, and the slots through which they pass their arrays."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from maxjax._ir.program import Kind, Program, Value
from maxjax._kit.body import Data
from maxjax._kit.signature import dims_in
from maxjax._kit.target import Target
from maxjax._passes.cutting import Count, buffer_states, cut, used_by
from maxjax._passes.merging import Merged
from maxjax._types.dim import names_in
from maxjax.engine._buckets import Buckets, BucketsLike
from maxjax.engine._compiled import Compiled
from maxjax.engine._meshes import Partitioned, Ranked
from maxjax.engine._stages import Counting, Exchange, Slots, Stage


class Options(NamedTuple):
    check_indices: bool = True
    buckets: Buckets | None = None

    @classmethod
    def of(cls, program: Program, buckets: BucketsLike, check_indices: bool) -> "Options":
        ladders = Buckets(buckets, names_in(dims_in(program)))
        return cls(check_indices, None if buckets is False else ladders)


@dataclass
class Schedule:
    """What a run does.

    Attributes:
        values: What each slot holds. The first are the arguments.
        random_state: The slot that starts as the process's random state, if the program draws.
        states: For each slot that holds a written buffer at some point, that argument's position.
        released: For each stage, the slots that nothing after it needs.
    """

    values: Sequence[Value]
    random_state: int | None
    stages: Sequence[Stage]
    outputs: Sequence[int]
    states: dict[int, int]
    released: Sequence[Sequence[int]]

    @property
    def is_merged(self) -> bool:
        return any(isinstance(stage, Ranked) for stage in self.stages)

    def slots(self, arrays: Mapping[Value, Data]) -> Slots:
        """Returns the slots as a run starts: weights and constants, and None elsewhere."""
        return list(map(arrays.get, self.values))

    def bind(self, arrays: Mapping[Value, Data]) -> None:
        """Lets the stages on several devices arrange their weights once, for all runs."""
        for stage in self.stages:
            if isinstance(stage, Ranked | Partitioned):
                stage.bind(arrays)


def lay_out(name: str, program: Program, target: Target, options: Options) -> Schedule:
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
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
        if isinstance(part, Program) and target.mesh:
            stages.append(Partitioned(name, part, *ends, checks, target.mesh))
        elif isinstance(part, Program):
            stages.append(Compiled(name, part, part.nodes[0].device, *ends, checks))
        elif isinstance(merged := part.statics[-1], Merged):
            stages.append(Ranked(name, merged, slots.__getitem__, checks))
        else:
            stages.append(Exchange(part, *ends))
        if isinstance(stages[-1], Compiled):
            stages[-1].buckets = options.buckets

    outputs = slots_of(program.outputs)
    kept = {*program.values_of(Kind.WEIGHT, Kind.CONSTANT), *program.outputs}
    released: list[list[int]] = [[] for _ in parts]
    for value, number in {x: n for n, part in enumerate(parts) for x in used_by(part)}.items():
        if value not in kept:
            released[number].append(slots[value])
    return Schedule(
        values=list(slots),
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
