"""Runs a saved model: a plan whose one stage is the program from the file."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array, lax

from maxjax._dispatch import generator
from maxjax._dispatch.blocks import Block
from maxjax._kit.checks import Report
from maxjax._kit.packed import Packed
from maxjax._types.device import DeviceRef
from maxjax._types.dim import names_in
from maxjax.engine._model_file import SavedModel
from maxjax.engine._plan import Plan
from maxjax.engine._stages import Program


def as_dtype(value: Any, dtype: np.dtype) -> Array:
    """Returns the bits of an array, packed or not, in a dtype of the same width."""
    bits = value.bits if isinstance(value, Packed) else value
    return bits if bits.dtype == dtype else lax.bitcast_convert_type(bits, dtype)


class SavedProgram(Program):
    """Its slots are the program's arguments, and then its results."""

    def __init__(self, saved: SavedModel, device: DeviceRef) -> None:
        count = len(saved.program.in_avals)
        results = range(count, count + len(saved.output_types) + len(saved.written))
        name = saved.program.fun_name
        super().__init__(name, Block((), ()), device, range(count), results, saved.written, True)
        self.saved = saved
        self.names = names_in(dim for type in saved.input_types for dim in type.shape)

    def function(self, sizes: dict[str, Any]) -> Callable[..., tuple[list[Any], Report | None]]:
        saved = self.saved
        for constraint in saved.constraints:
            constraint.check(sizes)

        def with_sizes(message: str) -> str:
            return re.sub(r"\{(\w+)\}", lambda match: str(sizes.get(match[1], match[0])), message)

        checks = tuple(check._replace(message=with_sizes(check.message)) for check in saved.checks)

        def program(*arguments: Any) -> tuple[list[Any], Report | None]:
            dtypes = (aval.dtype for aval in saved.program.in_avals)
            results = list(saved.program.call(*map(as_dtype, arguments, dtypes)))
            for index, position in enumerate(saved.written, len(saved.output_types)):
                dtype = saved.input_types[position].dtype.dtype
                if results[index].dtype != dtype:
                    results[index] = Packed(results[index], dtype)
            return (results[:-1], Report(results[-1], checks)) if checks else (results, None)

        program.__name__ = self.name
        return program


def restore(saved: SavedModel, device: DeviceRef) -> Plan:
    program = SavedProgram(saved, device)
    outputs, states = (
        program.outputs[: len(saved.output_types)],
        program.outputs[len(saved.output_types) :],
    )
    constants = [None] * len(saved.input_types) + list(saved.weights)
    return Plan(
        name=saved.name,
        input_types=saved.input_types,
        output_types=saved.output_types,
        constants=constants + [None] * (saved.draws + len(program.outputs)),
        feeds={len(constants): ("random state", generator.next_state)} if saved.draws else {},
        stages=[program],
        outputs=outputs,
        states=dict(zip(states, saved.written, strict=True)),
        released=[()],
    )
