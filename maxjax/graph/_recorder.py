"""The recorder behind a `Graph`: it keeps every node, and what the nodes take from outside."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from maxjax._dispatch import mode
from maxjax._dispatch.blocks import LITERAL_SIZE
from maxjax._dispatch.lazy import LazySymbol
from maxjax._dispatch.nodes import Node, Symbol
from maxjax._dispatch.recorder import Recorder
from maxjax._dispatch.storage import Storage, location
from maxjax._kit.op import Spec
from maxjax._kit.shapes import as_size
from maxjax._types.defaults import resolve_device
from maxjax._types.device import DeviceRef
from maxjax._types.dim import names_in
from maxjax._types.tensor_type import Type
from maxjax.errors import ArgumentError, NoGraphError, ShapeError, UsageError


class Feed(NamedTuple):
    """A hidden input, whose value a model asks for on each call."""

    storage: Storage
    symbol: Symbol
    provide: Callable[[], Any]


def spec_of(type: Type) -> Spec:
    return Spec(tuple(map(as_size, type.shape)), type.dtype.dtype, type.device)


class GraphRecorder(Recorder):
    def __init__(self, graph: Any) -> None:
        super().__init__()
        self.graph = graph
        self.nodes: list[Node] = []
        self.constants: dict[Symbol, Any] = {}  # arrays, and lazy symbols to compute at load
        self.weights: dict[str, Symbol] = {}
        self.feeds: dict[str, Feed] = {}
        self._captured: dict[tuple[int, DeviceRef], Symbol] = {}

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
        return self.capture(storage.snapshot(), resolve_device())

    def input_for(self, operand: Any, device: DeviceRef) -> Any:
        is_large = isinstance(operand, np.ndarray) and operand.size > LITERAL_SIZE
        if is_large or isinstance(operand, jax.Array):
            return self.capture(operand, device, follows=not getattr(operand, "committed", False))
        return super().input_for(operand, device)

    def capture(self, value: Any, device: DeviceRef, follows: bool = False) -> Symbol:
        """Makes a constant of a value from outside: on its own device, unless it `follows`."""
        device = device if follows else location(value) or device
        key = (id(value), device)
        if key not in self._captured:
            self._captured[key] = self.new_symbol(Spec(value.shape, value.dtype, device))
            self.constants[self._captured[key]] = value
        return self._captured[key]

    def write(self, storage: Storage, symbol: Symbol) -> None:
        if not (isinstance(storage.value, Symbol) and storage.value.recorder is self):
            raise UsageError(
                f"the destination comes from outside {self}, where it is a constant.\n"
                "Declare an input with a BufferType, and pass the tensor when the model runs."
            )
        storage.value = symbol

    def keep(self, node: Node) -> None:
        self.nodes.append(node)

    def value_of(self, symbol: Symbol) -> Any:
        raise UsageError(
            f"this tensor is symbolic: it belongs to {self}, and has no values to read.\n"
            "Make it an output and run the model, or branch with F.where or F.cond."
        )

    def weight(self, name: str, type: Type) -> Symbol:
        """Returns the value that is supplied under `name` at load."""
        spec = spec_of(type)
        if names_in(spec.shape):
            raise ShapeError(f"the weight {name!r} needs a static shape, got {type.shape}.")
        symbol = self.weights.setdefault(name, self.new_symbol(spec))
        if (symbol.shape, symbol.dtype, symbol.device) != spec:
            raise ArgumentError(f"{self} already has a weight {name!r} of another type.")
        return symbol

    def feed(self, name: str, type: Type, provide: Callable[[], Any]) -> Storage:
        """Returns state that starts each run as `provide()`, such as a random key."""
        if name not in self.feeds:
            symbol = self.new_symbol(spec_of(type))
            self.feeds[name] = Feed(Storage(symbol), symbol, provide)
        return self.feeds[name].storage

    def __str__(self) -> str:
        return f"the graph {self.graph.name!r}"


def current_graph_recorder(needed_by: str) -> GraphRecorder:
    recorder = mode.current_recorder()
    root = recorder and recorder.root
    if not isinstance(root, GraphRecorder):
        raise NoGraphError(f"{needed_by} needs a current graph.\nUse it inside `with Graph(...)`.")
    return root
