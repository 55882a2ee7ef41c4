"""The stages of a run, and those that come between its XLA programs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from maxjax._dispatch import eager
from maxjax._dispatch.recorder import size_is_needed
from maxjax._ir.program import Node
from maxjax._kit.body import as_list
from maxjax._kit.checks import Report
from maxjax._kit.signature import map_sizes
from maxjax._types.dim import evaluate

# A slot for each value that enters or leaves a stage: its array, or None before and after its use.
Slots: TypeAlias = list[Any]


class Stage(Protocol):
    @property
    def outputs(self) -> Sequence[int]: ...

    def run(self, values: Slots, sizes: dict[str, int]) -> Report | None: ...

    def run_traced(self, values: Slots, sizes: dict[str, int]) -> Report | None:
        """Runs under one of the user's JAX transforms, at the exact sizes."""


@dataclass
class Exchange:
    """An op between devices: a transfer or a collective."""

    node: Node
    inputs: Sequence[int]
    outputs: Sequence[int]

    def run(self, values: Slots, sizes: dict[str, int]) -> None:
        statics = map_sizes(self.node.statics, lambda dim: evaluate(dim, sizes))
        result, _ = eager.run(self.node.op, statics, [values[i] for i in self.inputs], None, False)
        for slot, array in zip(self.outputs, as_list(result), strict=True):
            values[slot] = array

    run_traced = run


@dataclass
class Counting:
    """Reads a size that depends on data."""

    name: str
    slot: int
    outputs: Sequence[int] = ()

    def run(self, values: Slots, sizes: dict[str, int]) -> None:
        sizes[self.name] = int(values[self.slot].item())

    def run_traced(self, values: Slots, sizes: dict[str, int]) -> None:
        raise size_is_needed(f"the size {self.name}", "as an int under jax.jit and the like")
