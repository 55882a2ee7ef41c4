"""Records calls. Graphs, lazy blocks and the bodies of control flow all build on it."""

import abc
import itertools
from collections.abc import Callable, Sequence

import jax

from maxjax._dispatch.calls import Bindings, Call, Recorded, Symbol
from maxjax._dispatch.handles import Handle
from maxjax._dispatch.operands import Converted
from maxjax._dispatch.storage import Storage, location
from maxjax._ir.origins import callers_line
from maxjax._ir.program import SizeOperand
from maxjax._kit.body import as_list
from maxjax._kit.inference import infer
from maxjax._kit.op import Op, Spec, Statics
from maxjax._kit.packed import Stored
from maxjax._kit.shapes import as_size
from maxjax._kit.signature import dims_in
from maxjax._types.defaults import resolve_device
from maxjax._types.device import DeviceRef
from maxjax._types.dim import Length, SymbolicDim, names_in
from maxjax.errors import ShapeError, UsageError

_serial_numbers = itertools.count()


class Recorder(abc.ABC):
    """Types calls, and keeps them in place of running them.

    Attributes:
        x64: 64-bit types are real, whatever the user's JAX setting.
        count_names: For each mask that has been an index, the name of the size that it selects.
    """

    measures_unnamed_sizes = False
    makes_a_model = False  # its calls are compiled as one program, and not run one by one

    def __init__(self, x64: bool = True) -> None:
        self.bindings: Bindings = {}
        self.count_names: dict[object, str] = {}
        self.x64 = x64

    @property
    def root(self) -> "Recorder":
        """The outermost recorder: this one, unless it records a branch or a loop."""
        return self

    @abc.abstractmethod
    def read(self, storage: Storage) -> Recorded:
        """Returns what stands for a tensor's present value among a call's inputs."""

    @abc.abstractmethod
    def write(self, storage: Storage, symbol: Symbol) -> None:
        """Makes a symbol the value of a tensor that is stored into."""

    @abc.abstractmethod
    def keep(self, call: Call) -> None:
        """Takes a new call."""

    @abc.abstractmethod
    def value_of(self, symbol: Symbol) -> Stored:
        """Returns a symbol's array, or says why it has none."""

    def new_symbol(self, spec: Spec) -> Symbol:
        return Symbol(spec.shape, spec.dtype, resolve_device(spec.device), self)

    def input_for(self, operand: Converted, device: DeviceRef) -> Recorded:
        """Returns what stands for an operand among the inputs of a call on `device`."""
        return self.read(operand._storage) if isinstance(operand, Handle) else operand

    def record(
        self,
        op: Op,
        statics: Statics,
        operands: Sequence[Converted],
        device: DeviceRef | None,
        origin: str = "",
    ) -> Symbol | list[Symbol]:
        device = resolve_device(device)
        inputs = [self.input_for(operand, device) for operand in operands]
        sizes = [size for x in inputs if isinstance(x, SizeOperand) for size in x.sizes]
        names = names_in([*dims_in(statics), *sizes])
        for name in names:
            if name not in self.bindings:
                raise unknown_dim(name)
        specs = tuple(Spec(x.shape, x.dtype, location(x) or device) for x in inputs)
        typed = infer(op, statics, specs, self.x64 or jax.enable_x64.value)
        outputs = [self.new_symbol(x._replace(device=x.device or device)) for x in as_list(typed)]
        self.keep(Call(op, statics, inputs, outputs, tuple(names), origin or callers_line()))
        return outputs if isinstance(typed, list) else outputs[0]

    def record_update(
        self, op: Op, statics: Statics, operands: Sequence[Converted], device: DeviceRef | None
    ) -> list[Symbol]:
        """Records an op that stores into its leading operands."""
        results = as_list(self.record(op, statics, operands, device))
        for destination, symbol in zip(operands[: op.updates], results, strict=False):
            assert isinstance(destination, Handle)
            self.write(destination._storage, symbol)
        return results

    def settle_size(self, argument: str, declared: object, measure: Callable[[], object]) -> Length:
        if declared is None:
            if not self.measures_unnamed_sizes:
                raise size_is_needed(argument, "in a graph: pass an int, or a name for it")
            declared = unnamed_size()
        size = as_size(declared)
        if isinstance(size, SymbolicDim) and size.name not in self.bindings:
            measured = measure()
            count = self.read(measured._storage) if isinstance(measured, Handle) else None
            self.bind(size.name, count if isinstance(count, Symbol) else as_size(measured))
        return size

    def bind(self, name: str, size: Length | Symbol) -> None:
        self.bindings[name] = size


def unnamed_size() -> str:
    return f"size{next(_serial_numbers)}"


def size_is_needed(argument: str, where: str) -> UsageError:
    return UsageError(f"{argument} depends on the data, so it is required {where}.")


def unknown_dim(dim: object) -> ShapeError:
    return ShapeError(
        f"the dim {dim} has no size here.\n"
        "A name gets its size from a graph's input types, from F.rebind or from an out_dim."
    )
