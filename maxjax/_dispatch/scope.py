"""The recorder of one branch or loop body. What it reads from outside becomes a parameter."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from maxjax._dispatch import mode
from maxjax._dispatch.blocks import LITERAL_SIZE, Block, live_nodes
from maxjax._dispatch.nodes import Node, Symbol
from maxjax._dispatch.recorder import Recorder
from maxjax._dispatch.storage import Storage, location
from maxjax._kit.dtypes import allowed_dtype
from maxjax._kit.op import Spec
from maxjax._types.defaults import resolve_device, setting
from maxjax._types.device import DeviceRef
from maxjax.errors import CompileError, UsageError


class Scope(Recorder):
    """Records a function, and leaves the tensors that it stores into as they were.

    Attributes:
        captured: The parameter for each tensor from outside.
        stored: The last value of each of those that was stored into.
    """

    def __init__(self) -> None:
        trace, current = mode.current_trace(), mode.active()
        super().__init__(x64=trace is None and (current is None or current.x64))
        self.parent = mode.current_recorder()
        self.bindings = dict(self.parent.bindings) if self.parent else {}
        self.nodes: list[Node] = []
        self.captured: dict[Storage, Symbol] = {}
        self.stored: dict[Storage, Symbol] = {}

    @property
    def root(self) -> Recorder:
        return self.parent.root if self.parent else self

    def run(self, function: Callable[[], Any]) -> Any:
        with setting(mode.current, mode.Mode(mode.current_trace(), self, self.x64, in_graph=True)):
            return function()

    def parameter(self, value: Any, device: DeviceRef | None = None) -> Symbol:
        dtype = value.dtype if self.x64 else allowed_dtype(value.dtype)
        return self.new_symbol(Spec(value.shape, dtype, location(value) or resolve_device(device)))

    def _is_mine(self, storage: Storage) -> bool:
        return isinstance(storage.value, Symbol) and storage.value.recorder is self

    def read(self, storage: Storage) -> Symbol:
        if self._is_mine(storage):
            return storage.value
        if storage not in self.captured:
            self.captured[storage] = self.parameter(
                storage.value if self.parent else storage.read()
            )
        return self.stored.get(storage) or self.captured[storage]

    def input_for(self, operand: Any, device: DeviceRef) -> Any:
        is_large = isinstance(operand, np.ndarray) and operand.size > LITERAL_SIZE
        if is_large or isinstance(operand, jax.Array):
            self.captured[Storage(operand)] = symbol = self.parameter(operand, device)
            return symbol
        return super().input_for(operand, device)

    def write(self, storage: Storage, symbol: Symbol) -> None:
        if self._is_mine(storage):
            storage.value = symbol
        else:
            self.stored[storage] = symbol

    def keep(self, node: Node) -> None:
        if node.op.spans_devices:
            raise CompileError(
                "a branch or a loop runs on one device, so it cannot hold a transfer or a "
                "collective.\nMove the call outside."
            )
        self.nodes.append(node)

    def bind(self, name: str, size: Any) -> None:
        if isinstance(size, Symbol):
            raise CompileError(
                f"the size {name} depends on data, which a branch or a loop cannot hold.\n"
                "Pass an int, or move the call outside."
            )
        super().bind(name, size)

    def value_of(self, symbol: Symbol) -> Any:
        raise UsageError(
            f"this tensor is symbolic: it belongs to {self}, and has no values to read.\n"
            "Return it from that function."
        )

    def block(
        self,
        own: Sequence[Symbol],
        outer: Sequence[Storage],
        updates: int,
        results: Sequence[Symbol],
    ) -> Block:
        """The block from `outer` and `own` to the first `updates` of `outer` and `results`."""
        results = [*map(self.read, outer[:updates]), *results]
        parameters = [*(self.captured.get(s) or self.parameter(s.value) for s in outer), *own]
        nodes = live_nodes(self.nodes, results, lambda node: ())
        return Block.of(parameters, nodes, results, self.bindings)

    def __str__(self) -> str:
        return "a function given to cond or while_loop"
