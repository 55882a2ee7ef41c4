"""The recorder of one branch or loop body. What it reads from outside becomes an input."""

from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

import jax
import numpy as np

from maxjax._dispatch import mode
from maxjax._dispatch.calls import LITERAL_SIZE, Call, Recorded, Symbol, freeze
from maxjax._dispatch.operands import Converted
from maxjax._dispatch.recorder import Recorder
from maxjax._dispatch.storage import Storage, location
from maxjax._ir.program import Kind, Program
from maxjax._kit.dtypes import allowed_dtype
from maxjax._kit.op import Spec
from maxjax._types.arrays import Shaped
from maxjax._types.defaults import setting
from maxjax._types.device import DeviceRef
from maxjax._types.dim import Length
from maxjax.errors import CompileError, UsageError

_R = TypeVar("_R")


class Scope(Recorder):
    """Records a function, and leaves the tensors that it stores into as they were.

    Attributes:
        captured: The input for each tensor from outside.
        stored: The last value of each of those that was stored into.
    """

    def __init__(self) -> None:
        trace, current = mode.current_trace(), mode.active()
        super().__init__(x64=trace is None and (current is None or current.x64))
        self.parent = mode.current_recorder()
        self.bindings = dict(self.parent.bindings) if self.parent else {}
        self.calls: list[Call] = []
        self.captured: dict[Storage, Symbol] = {}
        self.stored: dict[Storage, Symbol] = {}

    @property
    def root(self) -> Recorder:
        return self.parent.root if self.parent else self

    def run(self, function: Callable[[], _R]) -> _R:
        with setting(mode.current, mode.Mode(mode.current_trace(), self, self.x64, in_graph=True)):
            return function()

    def parameter(self, value: Shaped, device: DeviceRef | None = None) -> Symbol:
        dtype = value.dtype if self.x64 else allowed_dtype(value.dtype)
        return self.new_symbol(Spec(value.shape, dtype, location(value) or device))

    def _is_mine(self, storage: Storage) -> bool:
        return isinstance(storage.value, Symbol) and storage.value.recorder is self

    def read(self, storage: Storage) -> Symbol:
        if self._is_mine(storage):
            return storage.value
        if storage not in self.captured:
            value = storage.value if self.parent else storage.read()
            self.captured[storage] = self.parameter(value)
        return self.stored.get(storage) or self.captured[storage]

    def input_for(self, operand: Converted, device: DeviceRef) -> Recorded:
        if isinstance(operand, jax.Array) or (
            isinstance(operand, np.ndarray) and operand.size > LITERAL_SIZE
        ):
            self.captured[Storage(operand)] = symbol = self.parameter(operand, device)
            return symbol
        return super().input_for(operand, device)

    def write(self, storage: Storage, symbol: Symbol) -> None:
        if self._is_mine(storage):
            storage.value = symbol
        else:
            self.stored[storage] = symbol

    def keep(self, call: Call) -> None:
        if call.op.spans_devices:
            raise CompileError(
                "a branch or a loop runs on one device, so it cannot hold a transfer or a "
                "collective.\nMove the call outside."
            )
        self.calls.append(call)

    def bind(self, name: str, size: Length | Symbol) -> None:
        if isinstance(size, Symbol):
            raise CompileError(
                f"the size {name} depends on data, which a branch or a loop cannot hold.\n"
                "Pass an int, or move the call outside."
            )
        super().bind(name, size)

    def value_of(self, symbol: Symbol) -> NoReturn:
        raise UsageError(
            f"this tensor is symbolic: it belongs to {self}, and has no values to read.\n"
            "Return it from that function. To give it to a JAX function, wrap that in F.from_jax."
        )

    def program(
        self, outer: Sequence[Storage], own: Sequence[Symbol], updates: int, results: list[Symbol]
    ) -> Program:
        """The program from `outer` and `own` to the first `updates` of `outer` and `results`."""
        results = [*map(self.read, outer[:updates]), *results]
        inputs = [*(self.captured.get(s) or self.parameter(s.value) for s in outer), *own]
        return freeze([(x, Kind.CAPTURED, "") for x in inputs], self.calls, results, self.bindings)

    def __str__(self) -> str:
        return "a function given to cond, while_loop or scan"
