"""Lazy values, and the calls that they wait for."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

from maxjax._dispatch.calls import Recorded, Symbol, expand
from maxjax._kit.op import Op, Statics
from maxjax._types.dim import Dim, names_in


@dataclass(eq=False, slots=True, repr=False)
class LazySymbol(Symbol):
    """A lazy value. It drops its call once computed, which frees what only the call needed.

    Attributes:
        real: It was computed for the user, not only for a compiled model's sake.
        exclusive: Only a store reads it, so the store may donate it.
    """

    call: LazyCall | None = None
    array: Any = None
    real: bool = False
    exclusive: bool = False


@dataclass(eq=False, slots=True, repr=False)
class LazyCall:
    """A call that has not run.

    Attributes:
        siblings: The outputs, if there are several. A sole one is left out: with no cycle between
            the two, a dropped tensor frees its operands at once.
        counts: The symbols that give the call's named dims their sizes.
        is_off_mesh: Its result stays on one device, even if it is first read on a mesh.
    """

    op: Op
    statics: Statics
    inputs: list[Recorded]
    siblings: list[LazySymbol] | None = None
    counts: dict[str, LazySymbol] | None = None
    serial: int = field(default_factory=itertools.count().__next__)
    is_off_mesh: bool = False


def counts_for(names: tuple[str, ...], symbol: Symbol) -> dict[str, LazySymbol]:
    bindings = symbol.recorder.bindings
    sources = names_in(expand(Dim(name), bindings) for name in names)
    return {name: x for name in sources if isinstance(x := bindings.get(name), LazySymbol)}
