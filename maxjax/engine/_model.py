"""`Model`: a loaded graph."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import SupportsIndex, cast

import jax

from maxjax._dispatch import mode
from maxjax._dispatch.handles import Handle, storage_of, view
from maxjax._dispatch.storage import Hold, Storage, explain_loss
from maxjax._ir.program import Value
from maxjax._types.arrays import TensorLike
from maxjax._types.device import Device
from maxjax._types.dim import StaticDim, names_in
from maxjax._types.tensor_type import Type
from maxjax.driver import Buffer
from maxjax.dtype import DType
from maxjax.engine import _sizing
from maxjax.engine._binding import Loading
from maxjax.engine._buckets import sizes_by_name
from maxjax.engine._compiled import Compiled
from maxjax.engine._plan import Interface, Plan
from maxjax.engine._running import Runner
from maxjax.errors import ArgumentError, MaxjaxError, UsageError, at_the_call, blame
from maxjax.ops._tuned import native


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a model. A named dim is None in `shape`."""

    name: str
    dtype: DType
    shape: list[int | None]


class Model:
    """A graph or a saved model with its weights, ready to run.

    `InferenceSession.load` makes one. It is compiled exactly for the first sizes that it meets, and
    then once for each bucket of the dims that vary. Several threads may run it at once, each with
    its own buffers. Lazy weights are made when it first runs, warms up or is saved.
    """

    def __init__(self, loading: Loading) -> None:
        self._plan, self._lock = loading.plan, threading.Lock()
        self._state: Loading | Runner = loading
        if not loading.is_lazy:
            self._runner()

    @property
    def _interface(self) -> Interface:
        return self._plan.interface

    @property
    def _programs(self) -> list[Compiled]:
        return [stage for stage in self._plan.schedule.stages if isinstance(stage, Compiled)]

    def _runner(self) -> Runner:
        """Binds the weights, the first time."""
        with self._lock:
            if isinstance(self._state, Loading):
                self._plan, arrays = self._state.bind()
                watch = _sizing.RecompileWatch(self._interface.name)
                for stage in self._programs:
                    stage.on_compile = watch
                self._state = Runner(self._plan, arrays)
            return self._state

    def execute(self, *args: TensorLike) -> list[Buffer]:
        """Runs the model, and returns a list of its outputs.

        Args:
            *args: Buffers, tensors, arrays of any library, or numbers. An input that the graph
                writes to must be a `Buffer` or a `Tensor`, and is updated in place.

        Raises:
            ValueError: If an input does not have its type, or a check fails. Stores that came
                before that check have been made, and later ones have not.
        """
        try:
            results = self._runner().run(args)
            if any(isinstance(x, Handle) and storage_of(x).is_borrowed for x in args):
                jax.block_until_ready(results)  # its owner may refill it once the call returns
            return [view(Buffer, Storage(array, Hold.OWNED)) for array in results]
        except MaxjaxError as error:
            raise at_the_call(blame(error, self._interface.name))  # noqa: B904
        except (RuntimeError, ValueError) as error:
            explain_loss(error)
            raise

    def __call__(self, *args: TensorLike, **kwargs: TensorLike) -> list[Buffer]:
        """As `execute`, and also takes inputs by their names: `input0`, `input1` and so on."""
        if not kwargs:
            return self.execute(*args)
        names = [f"input{i}" for i in range(len(args), len(args) + len(kwargs))]
        if set(names) != set(kwargs):
            raise UsageError(
                f"after {len(args)} positional inputs, the names must be {', '.join(names)}; "
                f"got {', '.join(kwargs)}."
            )
        return self.execute(*args, *(kwargs[name] for name in names))

    def warm_up(self, /, **sizes: Iterable[SupportsIndex] | SupportsIndex) -> None:
        """Compiles ahead for every combination of some sizes, each bucket once.

        Nothing is run. What comes after a size that data decides is compiled when it is known.

        Args:
            **sizes: For each named dim of the inputs, a size or several. Those that an op refuses
                are left out, unless all are.

        Example:
            >>> from maxjax import Graph, InferenceSession, TensorType
            >>> model = InferenceSession().load(Graph("total", F.sum, [TensorType("int64", ["n"])]))
            >>> model.warm_up(n=range(5, 17))
            >>> print(model.explain())
            The model 'total' is 1 XLA program.
            n is padded.
            Compiled for n <= 8.
            Compiled for n <= 16.
        """
        names = names_in(dim for type in self._interface.input_types for dim in type.shape)
        checked = sizes_by_name("warm_up", sizes, names)
        if missing := [name for name in names if name not in checked]:
            raise ArgumentError(
                f"warm_up needs the sizes of {' and '.join(missing)}.\n"
                f"For a dim that does not vary, pass its one size, as in {missing[0]}=1."
            )
        self._runner()
        _sizing.warm_up(self._interface.name, self._programs, checked)

    def explain(self) -> str:
        """Says which dims are padded, what keeps each other one exact, and what is compiled.

        It also says which CPU kernels run. For several devices it says whether they share
        one program, and if not, why.
        """
        plan = self._plan
        kernels = native.describe(plan.recorded, plan.tuned, plan.target)
        return _sizing.explain(self._interface.name, self._programs, plan.why_apart, kernels)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program and its weights to one file, which `InferenceSession.load` reads.

        The file runs on a CPU or a GPU, at any size of the named dims, without the model's
        source. It appears whole or not at all.

        Raises:
            RuntimeError: If the graph holds something that the format cannot.
        """
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"save needs a path, got {type(path).__name__}.")
        from maxjax.engine._saving import v2  # it loads safetensors

        arrays = self._runner().arrays
        v2.write(self._plan, arrays, Path(path).expanduser())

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
        working = [device.to_device() for stage in self._programs for device in stage.devices]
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


def interface_of(model: Model) -> Interface:
    return model._plan.interface


def plan_of(model: Model) -> Plan:
    return model._plan


def shardings_of(model: Model) -> dict[Value, jax.NamedSharding]:
    """Returns how each weight lies on the model's mesh, if it has one."""
    arrays = model._runner().arrays if model._plan.target.mesh else {}
    return {x: cast(jax.NamedSharding, cast(jax.Array, y).sharding) for x, y in arrays.items()}


def set_forms(model: Model, *forms: object) -> None:
    """Has a model save how its inputs and results are nested."""
    model._plan.interface = model._plan.interface._replace(forms=forms)


def run_traced(model: Model, arguments: Sequence[object]) -> list[Buffer]:
    """Runs a model under one of the user's JAX transforms, which sees it at the exact sizes."""
    try:
        arrays = model._runner().run_traced(arguments)
    except MaxjaxError as error:
        raise at_the_call(blame(error, model._interface.name))  # noqa: B904
    return [view(Buffer, Storage(array, trace=mode.current_trace())) for array in arrays]
