"""The stages of a run: XLA programs, and what has to happen between them.

A stage reads and writes `values`, a list with a slot for each value that leaves a stage.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax

from maxjax._dispatch import eager
from maxjax._dispatch.blocks import Block
from maxjax._kit.checks import Report, collecting
from maxjax._kit.op import Op
from maxjax._kit.signature import dims_in, map_sizes
from maxjax._types.device import DeviceRef, jax_device
from maxjax._types.dim import evaluate, names_in

# How many sizes a program stays compiled for. The least recently used is dropped.
CACHED_SIZES = 64


class Stage(Protocol):
    @property
    def outputs(self) -> Sequence[int]: ...

    def run(self, values: list[Any], sizes: dict[str, int]) -> Report | None: ...


def _picker(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """With hundreds of weights, picking them one by one would show in the time of a call."""
    return operator.itemgetter(*slots) if len(slots) > 1 else lambda xs: [xs[i] for i in slots]


class Program:
    """The nodes that one device runs without a break, compiled once for each size."""

    def __init__(
        self,
        name: str,
        block: Block,
        device: DeviceRef,
        inputs: Sequence[int],
        outputs: Sequence[int],
        donated: Sequence[int],
        check_indices: bool,
    ) -> None:
        self.name, self.block, self.device = name, block, device
        self.inputs, self.outputs, self.donated = inputs, outputs, tuple(donated)
        self.check_indices = check_indices
        self.names = names_in(dims_in(block))
        self.on_compile: Callable[[int, dict[str, int]], None] = lambda count, sizes: None
        self._sharding = jax.sharding.make_single_device_sharding(jax_device(device))
        self._arguments = _picker(inputs)
        self._compiled = functools.lru_cache(maxsize=CACHED_SIZES)(self._compile)

    def function(self, sizes: dict[str, Any]) -> Callable[..., tuple[list[Any], Report | None]]:
        """Returns the program for JAX to trace. The sizes are ints, or JAX's symbolic dims."""
        block = map_sizes(self.block, lambda dim: evaluate(dim, sizes))

        def program(*arguments: Any) -> tuple[list[Any], Report | None]:
            with collecting(enabled=self.check_indices) as found:
                return block.run(arguments), found.report()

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

    def has_effects(self, values: list[Any]) -> bool:
        """Whether a program of static sizes prints or calls back, as a custom kernel may."""
        return bool(self._compiled().trace(*self._arguments(values)).jaxpr.effects)

    def run(self, values: list[Any], sizes: dict[str, int]) -> Report | None:
        compiled = self._compiled(*[sizes[name] for name in self.names])
        results, report = compiled(*self._arguments(values))
        for slot, result in zip(self.outputs, results, strict=True):
            values[slot] = result
        return report


@dataclass
class Exchange:
    """An op between devices: a transfer or a collective."""

    op: Op
    statics: tuple[Any, ...]
    inputs: Sequence[int]
    outputs: Sequence[int]

    def run(self, values: list[Any], sizes: dict[str, int]) -> None:
        statics = map_sizes(self.statics, lambda dim: evaluate(dim, sizes))
        result, _ = eager.run(self.op, statics, [values[slot] for slot in self.inputs], None, True)
        results = result if isinstance(result, list) else [result]
        for slot, array in zip(self.outputs, results, strict=True):
            values[slot] = array


@dataclass
class Count:
    """Reads a size that depends on data, so that the programs after it can be compiled."""

    name: str
    slot: int
    outputs: Sequence[int] = ()

    def run(self, values: list[Any], sizes: dict[str, int]) -> None:
        sizes[self.name] = int(values[self.slot].item())
