"""Runs a plan's stages on one call's arguments."""

import functools
import re
from collections.abc import Mapping, Sequence

import jax

from maxjax._dispatch import generator, mode, traced
from maxjax._dispatch.donation import exclusively
from maxjax._dispatch.storage import Storage
from maxjax._kit.packed import Stored
from maxjax._types.dim import evaluate, parse_dim
from maxjax.engine import _inputs
from maxjax.engine._binding import Arrays
from maxjax.engine._compiled import CACHED_SIZES
from maxjax.engine._plan import Plan
from maxjax.engine._stages import Slots
from maxjax.errors import UsageError


class Runner:
    def __init__(self, plan: Plan, arrays: Arrays) -> None:
        self._plan, self.arrays, self._types = plan, arrays, plan.interface.input_types
        self._slots = plan.schedule.slots(arrays)
        self._input_value = functools.partial(_inputs.input_value, anywhere=bool(plan.target.mesh))
        self._written = sorted(set(plan.schedule.states.values()))
        self._sizes = functools.lru_cache(CACHED_SIZES)(
            functools.partial(_inputs.bind_sizes, self._types)
        )

    def run(self, arguments: Sequence[object]) -> list[Stored]:
        _inputs.check_count(arguments, self._types)
        if mode.current_trace() is not None:
            raise UsageError(
                "a loaded model cannot run under jax.jit and the like.\n"
                "What maxjax.compile and Module.compile return can."
            )
        if not self._written:
            return self._run(arguments, {})
        buffers = _inputs.destinations(arguments, self._written)
        return exclusively(list(buffers.values()), lambda: self._run(arguments, buffers))

    def _start(self, arguments: Sequence[object], values: Slots) -> tuple[Slots, dict[str, int]]:
        count = len(arguments)
        values[:count] = given = list(map(self._input_value, arguments, self._types, range(count)))
        return values, self._sizes(tuple([value.shape for value in given])).copy()

    def _run(self, arguments: Sequence[object], buffers: Mapping[int, Storage]) -> list[Stored]:
        schedule, (values, sizes) = self._plan.schedule, self._start(arguments, self._slots.copy())
        given = values[: len(arguments)]
        for position, storage in buffers.items():
            values[position] = storage.claim(beside=given)
        if schedule.random_state is not None:
            values[schedule.random_state] = generator.next_state()
        with jax.enable_x64(True), mode.off_mesh():
            for stage, released in zip(schedule.stages, schedule.released, strict=True):
                report = stage.run(values, sizes)
                for slot in stage.outputs:
                    if slot in schedule.states:
                        buffers[schedule.states[slot]].replace(values[slot])
                if report is not None:
                    describe = functools.partial(_with_sizes, sizes)
                    report.raise_if_failed(describe, may_wait=stage is schedule.stages[-1])
                for slot in released:
                    values[slot] = None
        return [values[slot] for slot in schedule.outputs]

    def run_traced(self, arguments: Sequence[object]) -> list[Stored]:
        schedule = self._plan.unmerged
        _inputs.check_count(arguments, self._types)
        if schedule.random_state is not None:
            raise UsageError(
                "it draws from the global random state, which jax.jit and the like would read "
                "only once.\nMake a key one of its inputs, and pass that to each draw."
            )
        buffers = _inputs.destinations(arguments, self._written)
        values, sizes = self._start(arguments, schedule.slots(self.arrays))
        for stage in schedule.stages:
            report = stage.run_traced(values, sizes)
            for slot in stage.outputs:
                if slot in schedule.states:
                    traced.store(buffers[schedule.states[slot]], values[slot])
            traced.heed(report)
        return [values[slot] for slot in schedule.outputs]


def _with_sizes(sizes: Mapping[str, int], message: str) -> str:
    """Fills in the sizes that a padded program has left in a message, such as `{n + 1}`."""
    return re.sub(r"\{([^{}]+)\}", lambda size: str(evaluate(parse_dim(size[1]), sizes)), message)
