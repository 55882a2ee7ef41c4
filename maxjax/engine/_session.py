"""`InferenceSession`: turns graphs and saved files into models."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from maxjax._dispatch.constants import Constant
from maxjax._graph.graph import Graph, frozen
from maxjax._types.defaults import resolve_device
from maxjax._types.device import CPU, Device, DeviceLike, DeviceRef
from maxjax.custom._extensions import CustomExtensionsType, load_extensions
from maxjax.engine._binding import Loading
from maxjax.engine._buckets import BucketsLike
from maxjax.engine._cache import keep_programs_in
from maxjax.engine._garbage import collector_paused
from maxjax.engine._inputs import check_solvable
from maxjax.engine._model import Model
from maxjax.engine._plan import Interface
from maxjax.engine._schedule import Options
from maxjax.engine._weights import find_weights
from maxjax.errors import ArgumentError, UsageError


class InferenceSession:
    """Loads graphs and saved models.

    Args:
        devices: Kept in `devices`, with the CPU. A graph runs on the devices that it names,
            and a saved model on the first of these, or on them all if it was built for as many.
        num_threads: Kept for compatibility: XLA sizes its own thread pool.
        custom_extensions: Python files that register custom ops, or folders of them.
        check_indices: If false, models make no checks on values while they run. A bad read
            then gives NaN or the dtype's fill value, and a bad write is dropped. A saved model
            keeps the checks that it was saved with.
        cache: A folder that keeps compiled programs for later processes; by default the variable
            `MAXJAX_CACHE`, if it is set. It becomes JAX's cache, for the whole process.

    Example:
        >>> from maxjax import Graph, InferenceSession, TensorType
        >>> vector = TensorType(DType.int64, ["n"], DeviceRef.CPU())
        >>> model = InferenceSession().load(Graph("total", F.sum, [vector]))
        >>> model(np.arange(4))[0].tolist(), model(np.arange(5))[0].tolist()
        ([6], [10])
    """

    def __init__(
        self,
        devices: Iterable[DeviceLike] | None = None,
        num_threads: int | None = None,
        *,
        custom_extensions: CustomExtensionsType | None = None,
        check_indices: bool = True,
        cache: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(devices, Iterable | None):
            raise UsageError("devices must be a list, even of one device.")
        named = [resolve_device()] if devices is None else map(DeviceRef.from_device, devices)
        self._named = list(dict.fromkeys(named)) or [DeviceRef.CPU()]
        self._devices = list(dict.fromkeys([*(ref.to_device() for ref in self._named), CPU()]))
        self._check_indices = check_indices
        keep_programs_in(cache)
        load_extensions(custom_extensions)

    @property
    def devices(self) -> list[Device]:
        """The devices given, each once, and the CPU."""
        return list(self._devices)

    def load(
        self,
        model: Graph | str | os.PathLike[str],
        *,
        custom_extensions: CustomExtensionsType | None = None,
        weights_registry: Mapping[str, Any] | None = None,
        buckets: BucketsLike = True,
    ) -> Model:
        """Returns a model for a graph, or for the path of a file that `Model.save` wrote.

        Args:
            weights_registry: The data of each `Weight` and `constant_external`, by name: arrays
                of any library, or tensors. The model keeps the values that they have now.
            buckets: By default a named dim that varies is padded to a ladder of sizes, and one
                compile serves each step. `{"seq": [32, 128]}` sets a dim's sizes, above which the
                default ladder goes on. False compiles for each size. A saved model has its own,
                unless others are given.
        """
        load_extensions(custom_extensions)
        if weights_registry is not None and not hasattr(weights_registry, "keys"):
            raise UsageError(
                f"weights_registry must map names to arrays, got {type(weights_registry).__name__}."
            )
        if isinstance(model, str | os.PathLike):
            if weights_registry:
                raise ArgumentError("a saved model holds its weights.\nLeave out weights_registry.")
            return self._read(Path(model).expanduser(), buckets)
        if not isinstance(model, Graph):
            advice = "\nFor a Module, use module.compile(*input_types)." * hasattr(model, "forward")
            raise UsageError(f"load needs a Graph or a path, got {type(model).__name__}.{advice}")
        with collector_paused():
            graph = frozen(model)
            check_solvable(graph.input_types)
            options = Options.of(graph.program, buckets, self._check_indices)
            sources = graph.constants | find_weights(graph, weights_registry or {})
            interface = Interface(graph.name, graph.input_types, graph.output_types)
            return Model(Loading(interface, graph.program, sources, options))

    def _read(self, path: Path, buckets: BucketsLike) -> Model:
        from maxjax.engine._saving import reading  # it loads safetensors

        interface, program, options, read_arrays = reading.opened(path, self._named, buckets)
        constants = {value: Constant(array) for value, array in read_arrays().items()}
        return Model(Loading(interface, program, constants, options))
