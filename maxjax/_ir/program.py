"""A graph, a branch or a loop body, as data. Programs compare by structure."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from maxjax._kit.dtypes import index_dtype
from maxjax._kit.op import Op, Spec, Statics
from maxjax._kit.padding import true_size
from maxjax._kit.shapes import is_static
from maxjax._kit.signature import MapsSizes, dims_in, signature_of
from maxjax._types.device import DeviceRef
from maxjax._types.dim import Length, names_in


class Value(NamedTuple):
    """An input or a node's result. No two in a program have the same `id`."""

    id: int
    shape: tuple[Length, ...]
    dtype: np.dtype
    device: DeviceRef

    @property
    def type(self) -> Spec:
        return Spec(self.shape, self.dtype, self.device)

    def map_sizes(self, convert: MapsSizes) -> Value:
        return Value(self.id, convert(self.shape), self.dtype, self.device)


class Literal(NamedTuple):
    """A small array that is part of the program's text."""

    data: bytes
    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, array: np.ndarray) -> Literal:
        return cls(array.tobytes(), array.shape, array.dtype)

    def evaluate(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


@dataclass(frozen=True, slots=True)
class SizeOperand:
    """A named dim, or a shape with one, used as an integer operand."""

    sizes: tuple[Length, ...]
    shape: tuple[int, ...]
    dtype: np.dtype = np.dtype(np.int64)  # noqa: RUF009

    def map_sizes(self, convert: MapsSizes) -> SizeOperand:
        return SizeOperand(convert(self.sizes), self.shape)

    def evaluate(self) -> Array | np.ndarray:
        """Returns the array, once the dims have been given their sizes."""
        sizes = [true_size(size) for size in self.sizes]
        if all(map(is_static, sizes)):
            return np.array(sizes, np.int64).reshape(self.shape)
        return jnp.stack([jnp.asarray(size, index_dtype()) for size in sizes]).reshape(self.shape)


Use: TypeAlias = Value | Literal | SizeOperand


class Kind(enum.Enum):
    """Where an input comes from."""

    ARGUMENT = "argument"
    BUFFER = "buffer"  # an argument that may be stored into
    WEIGHT = "weight"  # supplied by name at load
    CONSTANT = "constant"  # an array that the graph captured, or that a pass computed
    RANDOM_STATE = "random state"
    CAPTURED = "captured"  # what a branch or a loop gets from the program around it


class Input(NamedTuple):
    value: Value
    kind: Kind
    name: str = ""

    def map_sizes(self, convert: MapsSizes) -> Input:
        return Input(convert(self.value), self.kind, self.name)


@dataclass(frozen=True, slots=True)
class Node:
    """One call of an op."""

    op: Op
    statics: Statics
    inputs: tuple[Use, ...]
    outputs: tuple[Value, ...]
    origin: str = field(default="", compare=False)  # the user's file and line

    @property
    def attrs(self) -> dict[str, object]:
        """The static arguments, by name."""
        return signature_of(self.op.function).options(self.statics)

    @property
    def arguments(self) -> dict[str, object]:
        """All the arguments, by name."""
        return signature_of(self.op.function).arguments(self.statics, self.inputs)

    @property
    def device(self) -> DeviceRef:
        return self.outputs[0].device

    @property
    def values(self) -> list[Value]:
        """The inputs that are neither literals nor sizes."""
        return [x for x in self.inputs if type(x) is Value]

    @property
    def programs(self) -> list[Program]:
        """The branches or loop bodies that the node runs."""
        return [static for static in self.statics if type(static) is Program]

    @property
    def names(self) -> list[str]:
        """The named dims whose sizes the node needs."""
        return names_in(dims_in(self))

    def map_sizes(self, convert: MapsSizes) -> Node:
        return Node(self.op, *convert((self.statics, self.inputs, self.outputs)), self.origin)


@dataclass(frozen=True, slots=True)
class Program:
    """Nodes in the order that they run. Arrays stay outside, in a dict by their input's value.

    Attributes:
        stores: Each input that is stored into, and its last value.
        counts: Each dim that data decides, and the value that gives its size.
    """

    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    stores: tuple[tuple[Value, Value], ...] = ()
    counts: tuple[tuple[str, Value], ...] = ()

    @property
    def devices(self) -> list[DeviceRef]:
        values = [x.value for x in self.inputs] + [x for n in self.walk() for x in n.outputs]
        return sorted({value.device for value in values}, key=lambda d: (d.device_type, d.id))

    def values_of(self, *kinds: Kind) -> list[Value]:
        return [input.value for input in self.inputs if input.kind in kinds]

    def work(self) -> Hashable:
        """Returns what is equal for programs that differ only in the ids of their values."""
        values = [*(x.value for x in self.inputs), *(x for n in self.nodes for x in n.outputs)]
        numbers: dict[Use, int] = {value: number for number, value in enumerate(values)}
        calls = tuple((n.op, n.statics, *(numbers.get(x, x) for x in n.inputs)) for n in self.nodes)
        types, kinds = tuple(x.type for x in values), tuple(x.kind for x in self.inputs)
        return calls, types, kinds, tuple(map(numbers.get, self.outputs))

    def walk(self) -> Iterator[Node]:
        """Yields every node, after those of its branches or loop bodies."""
        for node in self.nodes:
            for program in node.programs:
                yield from program.walk()
            yield node

    def map_sizes(self, convert: MapsSizes) -> Program:
        return Program(*convert((self.inputs, self.nodes, self.outputs, self.stores, self.counts)))
