"""What a recorder makes of a call, and how recorded calls are frozen into a `Program`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from maxjax._ir.program import Input, Kind, Literal, Node, Program, SizeOperand, Use, Value
from maxjax._kit.body import Data
from maxjax._kit.op import Op, Statics
from maxjax._kit.shapes import as_size
from maxjax._kit.signature import map_sizes
from maxjax._types.device import DeviceRef
from maxjax._types.dim import Dim, Length, evaluate, names_in

if TYPE_CHECKING:
    from maxjax._dispatch.recorder import Recorder

# A larger host array is an argument of the program, not a part of its text.
LITERAL_SIZE = 64


@dataclass(eq=False, slots=True, repr=False)
class Symbol:
    """A value that has a type but is not computed yet."""

    shape: tuple[Length, ...]
    dtype: np.dtype
    device: DeviceRef
    recorder: Recorder


Recorded: TypeAlias = Symbol | Data | SizeOperand

# What gives each named dim its size: another size, the symbol of a count that depends on data, or
# None for a dim of an input.
Bindings: TypeAlias = dict[str, Length | Symbol | None]


@dataclass(eq=False, slots=True, repr=False)
class Call:
    op: Op
    statics: Statics
    inputs: list[Recorded]
    outputs: list[Symbol]
    names: tuple[str, ...]  # of the dims whose values the call needs
    origin: str  # the user's file and line


def expand(size: Length, bindings: Bindings) -> Length:
    """Rewrites a size in the dims of inputs and in counts, which are what a run knows."""
    sources: dict[str, Length] = {name: Dim(name) for name in names_in([size])}
    bound = {n: expand(x, bindings) for n in sources if isinstance(x := bindings.get(n), Dim | int)}
    return as_size(evaluate(size, sources | bound)) if bound else size


def freeze(
    inputs: Iterable[tuple[Symbol, Kind, str]],
    calls: Iterable[Call],
    outputs: Iterable[Symbol],
    bindings: Bindings,
    stores: Sequence[tuple[Symbol, Symbol]] = (),
) -> Program:
    """Numbers the symbols, and expands the names that are bound to other sizes."""
    values: dict[Symbol, Value] = {}
    ids = itertools.count()

    def define(symbol: Symbol) -> Value:
        values[symbol] = Value(next(ids), symbol.shape, symbol.dtype, symbol.device)
        return values[symbol]

    def use(x: Recorded) -> Use:
        if isinstance(x, Symbol):
            return values[x]
        return x if isinstance(x, SizeOperand) else Literal.of(np.asarray(x))

    program = Program(
        tuple(Input(define(symbol), kind, name) for symbol, kind, name in inputs),
        tuple(
            Node(
                c.op, c.statics, tuple(map(use, c.inputs)), tuple(map(define, c.outputs)), c.origin
            )
            for c in calls
        ),
        tuple(values[symbol] for symbol in outputs),
        tuple((values[first], values[last]) for first, last in stores if last is not first),
        tuple((n, values[x]) for n, x in bindings.items() if isinstance(x, Symbol) and x in values),
    )
    has_aliases = any(isinstance(bound, Dim | int) for bound in bindings.values())
    return map_sizes(program, lambda dim: expand(dim, bindings)) if has_aliases else program
