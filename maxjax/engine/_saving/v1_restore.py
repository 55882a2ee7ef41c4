"""Runs a saved model: a plan whose one stage is the program from the file."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax import Array, lax

from maxjax._dispatch import generator
from maxjax._ir.program import Program
from maxjax._kit.checks import Report
from maxjax._kit.op import spec_of
from maxjax._kit.packed import Packed, Stored, pack
from maxjax._kit.signature import map_sizes
from maxjax._types.device import DeviceRef
from maxjax._types.dim import evaluate, names_in
from maxjax.engine._compiled import Compiled, Function
from maxjax.engine._plan import Interface, Plan
from maxjax.engine._saving.v1_file import SavedModel


def as_dtype(value: Stored, dtype: np.dtype) -> Array:
    """Returns the bits of an array, packed or not, in a dtype of the same width."""
    bits = value.bits if isinstance(value, Packed) else value
    return bits if bits.dtype == dtype else lax.bitcast_convert_type(bits, dtype)


class SavedProgram(Compiled):
    """Its slots are the program's arguments, and then its results."""

    def __init__(self, saved: SavedModel, device: DeviceRef) -> None:
        count = len(saved.program.in_avals)
        results = range(count, count + len(saved.output_types) + len(saved.written))
        name = saved.program.fun_name
        super().__init__(name, Program((), (), ()), device, range(count), results, True)
        self.saved, self.donated = saved, list(saved.written)
        self.names = names_in(dim for type in saved.input_types for dim in type.shape)
        self.exact_dims = dict.fromkeys(self.names, "a file of version 1 is not padded")

    def argument_types(self, sizes: Mapping[str, int]) -> list[object]:
        inputs = (
            map_sizes(spec_of(type)[:2], lambda dim: evaluate(dim, sizes))
            for type in self.saved.input_types
        )
        types = [jax.ShapeDtypeStruct(*x) for x in inputs]
        packed = [jax.eval_shape(pack, x) if i in self.donated else x for i, x in enumerate(types)]
        return [*packed, *self.saved.weights, *[generator.as_words(0)] * self.saved.draws]

    def function(
        self, sizes: Mapping[str, int], padded: Sequence[str] = (), *, in_parts: bool = False
    ) -> Function:
        saved = self.saved
        for constraint in saved.constraints:
            constraint.check(sizes)

        checks = tuple(saved.checks)

        def program(*arguments: Stored) -> tuple[list[Stored], Report | None]:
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
        Interface(saved.name, saved.input_types, saved.output_types),
        constants=constants + [None] * (saved.draws + len(program.outputs)),
        random_state=len(constants) if saved.draws else None,
        stages=[program],
        outputs=outputs,
        states=dict(zip(states, saved.written, strict=True)),
        released=[()],
    )
