"""The recorder behind a `Graph`: it keeps every call, and what the calls take from outside."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn, cast

import jax
import numpy as np

from maxjax._dispatch import mode
from maxjax._dispatch.calls import LITERAL_SIZE, Call, Recorded, Symbol, freeze
from maxjax._dispatch.constants import Constant
from maxjax._dispatch.handles import Handle, described, storage_of
from maxjax._dispatch.lazy import LazySymbol
from maxjax._dispatch.operands import Converted
from maxjax._dispatch.recorder import Recorder
from maxjax._dispatch.storage import Storage, is_sharded, location
from maxjax._ir.program import Kind, Program, Value
from maxjax._kit.body import Data
from maxjax._kit.op import Spec
from maxjax._kit.shapes import show
from maxjax._types.defaults import resolve_device
from maxjax._types.device import DeviceRef
from maxjax._types.dim import names_in
from maxjax._types.quantization import QuantizationEncoding
from maxjax.errors import ArgumentError, NoGraphError, OutsideStoreError, ShapeError, UsageError

if TYPE_CHECKING:
    from maxjax._graph.graph import Graph


class GraphRecorder(Recorder):
    makes_a_model = True

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.calls: list[Call] = []
        self.makers: dict[object, Call] = {}  # by each symbol that a call gave
        self._inputs: dict[Symbol, tuple[Kind, str]] = {}
        self._states: dict[Symbol, Storage] = {}  # of the inputs that may be stored into
        self._weights: dict[str, Symbol] = {}
        self.encodings: dict[str, QuantizationEncoding] = {}  # of the weights that declare one
        self._constants: dict[tuple[int, DeviceRef], Symbol] = {}
        self._arrays: dict[Symbol, Constant] = {}
        self.names: dict[int, str] = {}  # for constants, by the identity of their values
        self._random_state: Storage | None = None

    def add_input(self, spec: Spec, kind: Kind, name: str = "") -> Storage:
        storage = Storage(symbol := self.new_symbol(spec))
        self._inputs[symbol] = kind, name
        if kind in (Kind.BUFFER, Kind.RANDOM_STATE):
            self._states[symbol] = storage
        return storage

    def read(self, storage: Storage) -> Symbol:
        value = storage.value
        if isinstance(value, Symbol) and value.recorder is self:
            return value
        if isinstance(value, Symbol) and not isinstance(value, LazySymbol):
            raise UsageError(
                f"a value of {value.recorder} is used in {self}.\n"
                "A graph sees only its own inputs and what is computed from them."
            )
        if names_in(value.shape):
            storage.read()
        constant = Constant(storage.snapshot())
        constant.tensors.add(storage)
        return self.capture(constant, location(constant.value) or resolve_device())

    def input_for(self, operand: Converted, device: DeviceRef) -> Recorded:
        if is_sharded(described(operand)):  # it is on no one device, so it counts as on the call's
            value = storage_of(operand).snapshot() if isinstance(operand, Handle) else operand
            return self.capture(Constant(cast(Data, value)), device)
        if isinstance(operand, jax.Array):
            return self.capture(
                Constant(operand), (operand.committed and location(operand)) or device
            )
        if isinstance(operand, np.ndarray) and operand.size > LITERAL_SIZE:
            return self.capture(Constant(operand), device)
        return super().input_for(operand, device)

    def capture(self, constant: Constant, device: DeviceRef) -> Symbol:
        """Makes an input of a value from outside, unless it is one already."""
        value = constant.value
        symbol = self._constants.get(key := (id(value), device))
        if symbol is None or self._arrays[symbol].value is not value:  # a load may have freed it
            spec, name = Spec(value.shape, value.dtype, device), self.names.get(id(value), "")
            symbol = self._constants[key] = self.add_input(spec, Kind.CONSTANT, name).value
        self._arrays.setdefault(symbol, constant).tensors.update(list(constant.tensors))
        return symbol

    def write(self, storage: Storage, symbol: Symbol) -> None:
        if not (isinstance(storage.value, Symbol) and storage.value.recorder is self):
            raise OutsideStoreError(
                f"the destination comes from outside {self}, where it is a constant.\n"
                "Declare an input with a BufferType, and pass the tensor when the model runs."
            )
        storage.value = symbol

    def keep(self, call: Call) -> None:
        self.calls.append(call)
        self.makers.update(dict.fromkeys(call.outputs, call))

    def value_of(self, symbol: Symbol) -> NoReturn:
        raise UsageError(
            f"this tensor is symbolic: it belongs to {self}, and has no values to read.\n"
            "Make it an output and run the model, or branch with F.where or F.cond. "
            "To give it to a JAX function, wrap that in F.from_jax."
        )

    def weight(self, name: str, spec: Spec, encoding: QuantizationEncoding | None = None) -> Symbol:
        """Returns the value that is supplied under `name` at load."""
        if names_in(spec.shape):
            raise ShapeError(f"the weight {name!r} needs a static shape, got {show(spec.shape)}.")
        if name not in self._weights:
            self._weights[name] = self.add_input(spec, Kind.WEIGHT, name).value
        symbol = self._weights[name]
        is_recoded = encoding and self.encodings.setdefault(name, encoding) != encoding
        if is_recoded or (symbol.shape, symbol.dtype, symbol.device) != spec:
            raise ArgumentError(f"{self} already has a weight {name!r} of another type.")
        return symbol

    def random_state(self, device: DeviceRef) -> Storage:
        """Returns the state of the graph's draws, which each run takes from the process's."""
        if self._random_state is None:
            words = Spec((2,), np.dtype(np.uint32), device)
            self._random_state = self.add_input(words, Kind.RANDOM_STATE)
        return self._random_state

    def freeze(self, outputs: Sequence[Symbol]) -> tuple[Program, dict[Value, Constant]]:
        """Returns the program so far, and the arrays of its constants."""
        inputs = [(symbol, *source) for symbol, source in self._inputs.items()]
        stores = [(first, storage.value) for first, storage in self._states.items()]
        program = freeze(inputs, self.calls, outputs, self.bindings, stores)
        arrays = self._arrays.values()
        return program, dict(zip(program.values_of(Kind.CONSTANT), arrays, strict=True))

    def __str__(self) -> str:
        return f"the graph {self.graph.name!r}"


def current_graph_recorder(needed_by: str) -> GraphRecorder:
    recorder = mode.current_recorder()
    root = recorder and recorder.root
    if not isinstance(root, GraphRecorder):
        raise NoGraphError(f"{needed_by} needs a current graph.\nUse it inside `with Graph(...)`.")
    return root
