"""Records calls as nodes. Graphs, lazy blocks and the bodies of control flow all build on it."""

import abc
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from maxjax._dispatch.define import call_op
from maxjax._dispatch.eager import unknown_dim
from maxjax._dispatch.nodes import Node, SizeOperand, Symbol
from maxjax._dispatch.storage import Handle, Storage, location
from maxjax._kit.inference import infer
from maxjax._kit.moving import copy
from maxjax._kit.op import Op, Spec
from maxjax._kit.shapes import as_size, is_tensor
from maxjax._kit.signature import dims_in
from maxjax._types.defaults import resolve_device
from maxjax._types.device import DeviceRef
from maxjax._types.dim import Dim, SymbolicDim, evaluate, names_in
from maxjax.errors import UsageError

_serial_numbers = itertools.count()


class Recorder(abc.ABC):
    """Turns calls into nodes.

    Attributes:
        bindings: What gives each named dim its size: another size, the symbol of a count that
            depends on data, or None for a dim of an input.
    """

    measures_unnamed_sizes = False

    def __init__(self, x64: bool = True) -> None:
        self.bindings: dict[str, Any] = {}
        self.x64 = x64

    @property
    def root(self) -> "Recorder":
        """The outermost recorder: this one, unless it records a branch or a loop."""
        return self

    @abc.abstractmethod
    def read(self, storage: Storage) -> Any:
        """Returns what stands for a tensor's present value among a node's inputs."""

    @abc.abstractmethod
    def write(self, storage: Storage, symbol: Symbol) -> None:
        """Makes a symbol the value of a tensor that is stored into."""

    @abc.abstractmethod
    def keep(self, node: Node) -> None:
        """Takes a new node."""

    @abc.abstractmethod
    def value_of(self, symbol: Symbol) -> Any:
        """Returns a symbol's array, or says why it has none."""

    def new_symbol(self, spec: Spec) -> Symbol:
        return Symbol(spec.shape, spec.dtype, spec.device, self)

    def input_for(self, operand: Any, device: DeviceRef) -> Any:
        """Returns what stands for an operand among the inputs of a node on `device`."""
        return self.read(operand._storage) if isinstance(operand, Handle) else operand

    def record(
        self, op: Op, statics: tuple[Any, ...], operands: Sequence[Any], device: DeviceRef | None
    ) -> Symbol | list[Symbol]:
        device = resolve_device(device)
        if op.spans_devices:  # it runs outside any program, so its operands come out of one
            is_value = (isinstance(x, Handle | jax.Array) for x in operands)
            operands = [
                x if ok else call_op(copy, x) for x, ok in zip(operands, is_value, strict=True)
            ]
        inputs = [self.input_for(operand, device) for operand in operands]
        sizes = [size for x in inputs if isinstance(x, SizeOperand) for size in x.sizes]
        names = names_in([*dims_in(statics), *sizes])
        self.check_bound(names)
        specs = tuple(Spec(x.shape, x.dtype, location(x) or device) for x in inputs)
        typed = infer(op, statics, specs, self.x64 or jax.enable_x64.value)
        outputs = [
            self.new_symbol(spec._replace(device=spec.device or device))
            for spec in (typed if isinstance(typed, list) else [typed])
        ]
        self.keep(Node(op, statics, inputs, outputs, device, tuple(names), _callers_line()))
        return outputs if isinstance(typed, list) else outputs[0]

    def record_update(
        self, op: Op, statics: tuple[Any, ...], operands: Sequence[Any], device: DeviceRef | None
    ) -> list[Symbol]:
        """Records an op that stores into its leading operands."""
        results = self.record(op, statics, operands, device)
        assert isinstance(results, list)
        for destination, symbol in zip(operands[: op.updates], results, strict=False):
            self.write(destination._storage, symbol)
        return results

    def check_bound(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.bindings:
                raise unknown_dim(name)

    def settle_size(self, argument: str, declared: Any, measure: Callable[[], Any]) -> Any:
        if declared is None:
            if not self.measures_unnamed_sizes:
                raise size_is_needed(argument, "in a graph: pass an int, or a name for it")
            declared = unnamed_size()
        size = as_size(declared)
        if isinstance(size, SymbolicDim) and size.name not in self.bindings:
            measured = measure()
            is_count = is_tensor(measured)
            self.bind(size.name, self.read(measured._storage) if is_count else as_size(measured))
        return size

    def bind(self, name: str, size: Any) -> None:
        self.bindings[name] = size


def unnamed_size() -> str:
    return f"size{next(_serial_numbers)}"


def size_is_needed(argument: str, where: str) -> UsageError:
    return UsageError(f"{argument} depends on the data, so it is required {where}.")


def expand(size: Any, bindings: dict[str, Any]) -> Any:
    """Rewrites a size in the dims of inputs and in counts, which are what a run knows."""

    def source(name: str) -> Any:
        bound = bindings.get(name)
        return expand(bound, bindings) if isinstance(bound, Dim | int) else Dim(name)

    names = names_in([size])
    if not any(isinstance(bindings.get(name), Dim | int) for name in names):
        return size
    return as_size(evaluate(size, {name: source(name) for name in names}))


def counts_behind(names: Iterable[str], bindings: dict[str, Any]) -> dict[str, Any]:
    """Returns the symbols of the counts that named dims depend on, by name."""
    sources = names_in(expand(Dim(name), bindings) for name in names)
    return {name: bindings[name] for name in sources if isinstance(bindings.get(name), Symbol)}


def _callers_line() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "maxjax":
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
