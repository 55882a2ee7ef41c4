"""`Model`: a loaded graph."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from maxjax._dispatch import generator, mode
from maxjax._dispatch.donation import exclusively
from maxjax._dispatch.handles import storage_of, view
from maxjax._dispatch.storage import Hold, Storage, explain_loss
from maxjax._types.device import Device
from maxjax._types.dim import StaticDim
from maxjax._types.tensor_type import Type
from maxjax.driver import Buffer
from maxjax.dtype import DType
from maxjax.engine import _inputs, _model_file
from maxjax.engine._export import export
from maxjax.engine._plan import Plan
from maxjax.engine._stages import CACHED_SIZES, Compiled
from maxjax.errors import MaxjaxError, UsageError, at_the_call, blame

_COMPILES_BEFORE_WARNING = 16


class RecompileWarning(UserWarning):
    """A model has been compiled for many sizes."""


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a model. A named dim is None in `shape`."""

    name: str
    dtype: DType
    shape: list[int | None]


class Model:
    """A graph or a saved model with its weights, ready to run.

    `InferenceSession.load` makes one. It is compiled the first time that it meets each size of
    its named dims, and keeps the 64 most recently used. Several threads may run it at once, each
    with its own buffers.
    """

    def __init__(self, plan: Plan) -> None:
        self._interface = interface = plan.interface
        self._plan = plan
        self._written = sorted(set(plan.states.values()))
        self._sizes = functools.lru_cache(CACHED_SIZES)(
            functools.partial(_inputs.bind_sizes, interface.input_types)
        )
        watch = _RecompileWatch(interface.name)
        for stage in plan.stages:
            if isinstance(stage, Compiled):
                stage.on_compile = watch

    def execute(self, *args: Any) -> list[Buffer]:
        """Runs the model, and returns a list of its outputs.

        Args:
            *args: Buffers, tensors, arrays of any library, or numbers. An input that the graph
                writes to must be a `Buffer` or a `Tensor`, and is updated in place.

        Raises:
            ValueError: If an input does not have its type, or a check fails. Stores that came
                before that check have been made, and later ones have not.
        """
        try:
            return [view(Buffer, Storage(array, Hold.OWNED)) for array in self._run(args)]
        except MaxjaxError as error:
            raise at_the_call(blame(error, self._interface.name))  # noqa: B904
        except (RuntimeError, ValueError) as error:
            explain_loss(error)
            raise

    def __call__(self, *args: Any, **kwargs: Any) -> list[Buffer]:
        """As `execute`, and also takes inputs by their names: `input0`, `input1` and so on."""
        if not kwargs:
            return self.execute(*args)
        names = [f"input{i}" for i in range(len(args), len(args) + len(kwargs))]
        if set(names) != set(kwargs):
            raise UsageError(
                f"after {len(args)} positional inputs, the names must be {', '.join(names)}; "
                f"got {', '.join(kwargs)}."
            )
        return self.execute(*args, *map(kwargs.get, names))

    def _run(self, arguments: Sequence[Any]) -> list[Any]:
        wanted, count = len(self._interface.input_types), len(arguments)
        if count != wanted:
            is_list = count == 1 and isinstance(arguments[0], list | tuple)
            raise UsageError(
                f"the model takes {wanted} inputs, got {count}."
                + ("\nPass each by itself: model(*inputs)." if is_list else "")
            )
        if mode.current_trace() is not None:
            raise UsageError(
                "a compiled model cannot run under jax.jit and the like.\n"
                "Apply the transform to the function or Module that it was built from."
            )
        if not self._written:
            return self._run_stages(arguments)
        _inputs.check_destinations(arguments, self._written)
        storages = [storage_of(arguments[position]) for position in self._written]
        return exclusively(storages, lambda: self._run_stages(arguments))

    def _run_stages(self, arguments: Sequence[Any]) -> list[Any]:
        plan, count = self._plan, len(arguments)
        values = plan.constants.copy()
        values[:count] = given = list(
            map(_inputs.input_value, arguments, self._interface.input_types, range(count))
        )
        sizes = self._sizes(tuple([value.shape for value in given])).copy()
        for position in self._written:
            values[position] = storage_of(arguments[position]).claim(beside=given)
        if plan.random_state is not None:
            values[plan.random_state] = generator.next_state()
        with jax.enable_x64(True), mode.off_mesh():
            for stage, released in zip(plan.stages, plan.released, strict=True):
                report = stage.run(values, sizes)
                for slot in stage.outputs:
                    if slot in plan.states:
                        storage_of(arguments[plan.states[slot]]).replace(values[slot])
                if report is not None:
                    report.raise_if_failed()
                for slot in released:
                    values[slot] = None
        return [values[slot] for slot in plan.outputs]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program and its weights to one file, which `InferenceSession.load` reads.

        The file runs on a CPU or a GPU, at any size of the named dims, without the model's
        source. It appears whole or not at all.

        Raises:
            RuntimeError: If the graph is not one program, or prints.
        """
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"save needs a path, got {type(path).__name__}.")
        _model_file.write(export(self._plan), Path(path).expanduser())

    @property
    def input_metadata(self) -> list[TensorSpec]:
        """The name, dtype and shape of each input."""
        return _specs("input", self._interface.input_types)

    @property
    def output_metadata(self) -> list[TensorSpec]:
        """The name, dtype and shape of each output."""
        return _specs("output", self._interface.output_types)

    @property
    def input_devices(self) -> list[Device]:
        """The device of each input."""
        return [type.device.to_device() for type in self._interface.input_types]

    @property
    def output_devices(self) -> list[Device]:
        """The device of each output."""
        return [type.device.to_device() for type in self._interface.output_types]

    @property
    def devices(self) -> list[Device]:
        """The devices that the model uses."""
        working = [s.device.to_device() for s in self._plan.stages if isinstance(s, Compiled)]
        return list(dict.fromkeys([*self.input_devices, *working, *self.output_devices]))

    def __repr__(self) -> str:
        return f"Model({self._interface.name!r}, inputs={self.input_metadata})"


def _specs(prefix: str, types: Sequence[Type]) -> list[TensorSpec]:
    return [
        TensorSpec(
            f"{prefix}{i}", t.dtype, [int(d) if type(d) is StaticDim else None for d in t.shape]
        )
        for i, t in enumerate(types)
    ]


class _RecompileWatch:
    """Warns once, when one program of a model has been compiled many times."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._warned = False

    def __call__(self, compiles: int, sizes: dict[str, int]) -> None:
        if compiles >= _COMPILES_BEFORE_WARNING and not self._warned:
            self._warned = True
            latest = ", ".join(f"{name}={size}" for name, size in sizes.items())
            warnings.warn(
                f"the model {self._name!r} has been compiled for {compiles} sizes, now {latest}: "
                "each new size of a named dim recompiles. To avoid that, pad inputs to a few "
                "sizes such as powers of two, and decode with a fixed-size cache in a buffer.",
                RecompileWarning,
                stacklevel=_users_level(),
            )


def _users_level() -> int:
    """Returns the `stacklevel`, for the caller's warning, of the nearest frame outside maxjax."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "maxjax":
        frame, level = frame.f_back, level + 1
    return level
