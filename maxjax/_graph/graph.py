"""`Graph`: a computation that is recorded once, to be compiled and run at any size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextvars import Token
from typing import Any, NamedTuple

from maxjax._dispatch import mode
from maxjax._dispatch.calls import Symbol
from maxjax._dispatch.constants import Constant
from maxjax._dispatch.define import call_op
from maxjax._dispatch.handles import Handle, storage_of, view
from maxjax._dispatch.recorder import Recorder
from maxjax._dispatch.scope import Scope
from maxjax._graph.recorder import GraphRecorder, current_graph_recorder
from maxjax._graph.value import BufferValue, TensorValue
from maxjax._graph.weight import Weight
from maxjax._ir.printing import listing
from maxjax._ir.program import Kind, Program, Value
from maxjax._kit.moving import copy
from maxjax._kit.op import spec_of
from maxjax._tensor.display import panel
from maxjax._types.defaults import setting
from maxjax._types.device import DeviceLike, DeviceRef
from maxjax._types.dim import names_in
from maxjax._types.quantization import QuantizationEncoding
from maxjax._types.tensor_type import BufferType, TensorType, Type, check_type
from maxjax.custom._extensions import CustomExtensionsType, load_extensions
from maxjax.errors import ArgumentError, MaxjaxError, UsageError, blame
from maxjax.ops._shared.bodies import as_values


class _CurrentGraph:
    def __get__(self, instance: object, owner: type) -> Graph:
        return current_graph_recorder("Graph.current").graph


class Graph:
    """A recorded computation. Each op is checked as it is added.

    Build it inside `with graph:` and end with `graph.output(...)`, or pass `forward`, which is
    called at once on the inputs, then `*args` and `**kwargs`, and whose result is the output.

    Args:
        input_types: A `TensorType` for each input, or a `BufferType` for one that is written to.
        path: Not supported. `InferenceSession.load` reads a saved model.
        custom_extensions: Python files that register custom ops, or folders of them.

    Attributes:
        current: On the class, the graph that is being built; `LookupError` if there is none.
        device_chains: Kept for compatibility. Side effects keep the order that they were added in.

    Example:
        >>> from maxjax import Graph, TensorType
        >>> rows = TensorType(DType.float32, ["n", 4], DeviceRef.CPU())
        >>> with Graph("scale", input_types=[rows]) as graph:
        ...     graph.output(F.relu(graph.inputs[0]) * 2)
        >>> print(graph)
        graph scale(%0: float32[n, 4] on cpu:0):
          %1: float32[n, 4] = relu(%0)
          %2: float32[n, 4] = mul(%1, 2.0)
          return %2
    """

    current = _CurrentGraph()

    def __init__(
        self,
        name: str,
        forward: Callable[..., Any] | None = None,
        input_types: Iterable[Type] = (),
        path: None = None,
        *args: object,
        custom_extensions: CustomExtensionsType | None = (),
        **kwargs: object,
    ) -> None:
        if path is not None:
            raise ArgumentError("a Graph has no file form.\nUse InferenceSession().load(path).")
        if forward is not None and not callable(forward):
            raise UsageError(
                f"forward must be a function, got {type(forward).__name__}.\n"
                "Pass the types by keyword: Graph(name, input_types=[...])."
            )
        if not isinstance(input_types, Iterable):
            raise UsageError("input_types must be a list of types, even for one input.")
        load_extensions(custom_extensions)
        self.name = name
        self._recorder = GraphRecorder(self)
        self._tokens: list[Token[mode.Mode | None]] = []
        self.device_chains: dict[DeviceRef, object] = defaultdict(object)
        self._weights: dict[tuple[Recorder, str], Weight] = {}  # by where each was used
        self._made: dict[Hashable, tuple[object, TensorValue]] = {}
        self._weight_prefix = ""  # the start of a weight's name, that `ops.call` replaces
        self._outputs: list[Symbol] | None = None
        self._input_types = [check_type(t, f"input_types[{i}]") for i, t in enumerate(input_types)]
        self.inputs: tuple[Any, ...] = tuple(
            view(BufferValue, self._recorder.add_input(spec_of(type), Kind.BUFFER))
            if isinstance(type, BufferType)
            else view(TensorValue, self._recorder.add_input(spec_of(type), Kind.ARGUMENT))
            for type in self._input_types
        )
        dims = [dim for type in self._input_types for dim in type.shape]
        self._recorder.bindings.update(dict.fromkeys(names_in(dims)))
        if forward is not None:
            with self:
                self.output(*as_values(forward(*self.inputs, *args, **kwargs)))

    def __enter__(self) -> Graph:
        if mode.current_trace() is not None:
            raise UsageError("a Graph cannot be built under jax.jit and the like.")
        self._tokens.append(mode.current.set(mode.Mode(recorder=self._recorder, in_graph=True)))
        return self

    def __exit__(self, *exception: object) -> None:
        mode.current.reset(self._tokens.pop())

    def output(self, *values: object) -> None:
        """Ends the graph, with the values that a model returns."""
        if self._outputs is not None:
            raise UsageError(f"output was called twice on the graph {self.name!r}.")
        outputs: list[Symbol] = []
        with self:
            for position, value in enumerate(values):
                if isinstance(value, list | tuple):
                    raise UsageError("output takes each value by itself: graph.output(*values).")
                try:
                    tensor = value if isinstance(value, Handle) else call_op(copy, value)
                    outputs.append(self._recorder.read(storage_of(tensor)))
                except MaxjaxError as error:
                    blame(error, f"output {position}", overrule=True)
                    raise
        self._outputs = outputs

    def _finished_outputs(self) -> list[Symbol]:
        if self._outputs is None:
            raise UsageError(
                f"the graph {self.name!r} is not finished.\nEnd it with graph.output(...)."
            )
        return self._outputs

    @property
    def output_types(self) -> list[TensorType]:
        """The types of the values given to `output`."""
        return [TensorType(s.dtype, s.shape, s.device) for s in self._finished_outputs()]

    def add_weight(self, weight: Weight) -> TensorValue:
        """Adds a weight, as its first use would, and returns its value."""
        return weight._value_in(self)

    def _claim_name(self, weight: Weight) -> None:
        """Refuses a second weight of one name, unless the first was in another branch."""
        places: list[Recorder] = [self._recorder]
        recorder = mode.current_recorder()
        while isinstance(recorder, Scope):
            places.insert(1, recorder)
            recorder = recorder.parent
        if any(self._weights.get((place, weight.name), weight) is not weight for place in places):
            raise ArgumentError(
                f"the graph {self.name!r} has another weight {weight.name!r}.\n"
                "A Module's weights get their full names from load_state_dict or state_dict."
            )
        self._weights[places[-1], weight.name] = weight

    def _once(
        self, owner: object, make: Callable[[], TensorValue], key: Hashable = None
    ) -> TensorValue:
        """Returns an object's value in this graph. It is made once, outside any branch or loop."""
        if (entry := (id(owner), key)) not in self._made:
            with setting(mode.current, mode.Mode(recorder=self._recorder, in_graph=True)):
                self._made[entry] = owner, make()
        return self._made[entry][1]

    def add_subgraph(
        self,
        name: str,
        forward: Callable[..., Any] | None = None,
        input_types: Iterable[Type] = (),
        path: None = None,
        custom_extensions: CustomExtensionsType | None = (),
        devices: Iterable[DeviceLike] = (),
    ) -> Graph:
        """Returns a graph for `ops.call` to run within this one. `devices` changes nothing."""
        return Graph(name, forward, input_types, path, custom_extensions=custom_extensions)

    def __repr__(self) -> str:
        program, _ = self._recorder.freeze(self._outputs or [])
        return listing(program, self.name, is_finished=self._outputs is not None)

    def _repr_html_(self) -> str:
        return panel("Graph", str(self.name), repr(self))


class FrozenGraph(NamedTuple):
    name: str
    input_types: list[Type]
    output_types: list[TensorType]
    program: Program
    constants: dict[Value, Constant]
    weight_prefix: str = ""
    encodings: Mapping[str, QuantizationEncoding] = {}  # of the weights that declare one


def frozen(graph: Graph) -> FrozenGraph:
    """Returns a finished graph as it is now: stores and prints may still follow its output."""
    recorded = graph._recorder.freeze(graph._finished_outputs())
    types = graph._input_types, graph.output_types
    return FrozenGraph(
        str(graph.name), *types, *recorded, graph._weight_prefix, dict(graph._recorder.encodings)
    )
