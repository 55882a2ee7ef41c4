"""The stages of a run: XLA programs, and what has to happen between them."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import jax

from maxjax._dispatch import eager
from maxjax._ir.program import Kind, Node, Program
from maxjax._ir.tracing import trace
from maxjax._kit.body import Data, as_list
from maxjax._kit.checks import Report, collecting
from maxjax._kit.packed import Stored
from maxjax._kit.signature import dims_in, map_sizes
from maxjax._types.device import DeviceRef, jax_device
from maxjax._types.dim import evaluate, names_in

# How many sizes a program stays compiled for. The least recently used is dropped.
CACHED_SIZES = 64

# A slot for each value that enters or leaves a stage: its array, or None before and after its use.
Slots: TypeAlias = list[Any]
Function: TypeAlias = Callable[..., tuple[list[Stored], Report | None]]


class Stage(Protocol):
    @property
    def outputs(self) -> Sequence[int]: ...

    def run(self, values: Slots, sizes: dict[str, int]) -> Report | None: ...


def _picker(slots: Sequence[int]) -> Callable[[Slots], Sequence[Data]]:
    """With hundreds of weights, picking them one by one would show in the time of a call."""
    return operator.itemgetter(*slots) if len(slots) > 1 else lambda xs: [xs[i] for i in slots]


class Compiled:
    """A program that one device runs without a break, compiled once for each size."""

    def __init__(
        self,
        name: str,
        program: Program,
        device: DeviceRef,
        inputs: Sequence[int],
        outputs: Sequence[int],
        check_indices: bool,
    ) -> None:
        self.name, self.program, self.device = name, program, device
        self.inputs, self.outputs, self.check_indices = inputs, outputs, check_indices
        self.donated = [i for i, input in enumerate(program.inputs) if input.kind is Kind.BUFFER]
        self.names = names_in(dims_in(program))
        self.on_compile: Callable[[int, dict[str, int]], None] = lambda count, sizes: None
        self._sharding = jax.sharding.make_single_device_sharding(jax_device(device))
        self._arguments = _picker(inputs)
        self._compiled = functools.lru_cache(maxsize=CACHED_SIZES)(self._compile)

    def function(self, sizes: Mapping[str, int]) -> Function:
        """Returns the program for JAX to trace. The sizes may be JAX's symbolic dims."""
        sized = map_sizes(self.program, lambda dim: evaluate(dim, sizes))

        def program(*arguments: Stored) -> tuple[list[Stored], Report | None]:
            with collecting(enabled=self.check_indices) as found:
                return trace(sized, arguments), found.report()

        program.__name__ = self.name
        return program

    def _compile(self, *sizes: int) -> jax.stages.Wrapped:
        named = dict(zip(self.names, sizes, strict=True))
        self.on_compile(self._compiled.cache_info().misses, named)
        return jax.jit(
            self.function(named),
            in_shardings=self._sharding,
            out_shardings=self._sharding,
            donate_argnums=self.donated,
            compiler_options=eager.COMPILER_OPTIONS,
        )

    def has_effects(self, values: Slots) -> bool:
        """Whether a program of static sizes prints or calls back, as a custom kernel may."""
        return bool(self._compiled().trace(*self._arguments(values)).jaxpr.effects)

    def run(self, values: Slots, sizes: dict[str, int]) -> Report | None:
        compiled = self._compiled(*[sizes[name] for name in self.names])
        results, report = compiled(*self._arguments(values))
        for slot, result in zip(self.outputs, results, strict=True):
            values[slot] = result
        return report


@dataclass
class Exchange:
    """An op between devices: a transfer or a collective."""

    node: Node
    inputs: Sequence[int]
    outputs: Sequence[int]

    def run(self, values: Slots, sizes: dict[str, int]) -> None:
        statics = map_sizes(self.node.statics, lambda dim: evaluate(dim, sizes))
        result, _ = eager.run(self.node.op, statics, [values[i] for i in self.inputs], None, True)
        for slot, array in zip(self.outputs, as_list(result), strict=True):
            values[slot] = array


@dataclass
class Counting:
    """Reads a size that depends on data."""

    name: str
    slot: int
    outputs: Sequence[int] = ()

    def run(self, values: Slots, sizes: dict[str, int]) -> None:
        sizes[self.name] = int(values[self.slot].item())
