"""What a model remembers in order to be saved."""

import weakref
from collections.abc import Mapping
from typing import Generic, TypeVar

import jax

from maxjax._dispatch.lazy import LazySymbol
from maxjax._ir.program import Kind, Program, Value
from maxjax._kit.body import Data
from maxjax._passes.pruning import prune
from maxjax.graph._recorder import Constant

_Options = TypeVar("_Options")


class Source(Generic[_Options]):
    """The program before any pass, and after them.

    A model drops the weights that its passes have replaced, so it can save the first only while
    something else, such as its module, still holds those.
    """

    def __init__(
        self,
        recorded: Program,
        given: Mapping[Value, Constant],
        final: Program,
        kept: Mapping[Value, Data],
        options: _Options,
    ) -> None:
        self.options = options
        self._recorded, self._final, self._kept = prune(recorded), final, kept
        arrays = {v: x.array if isinstance(x, LazySymbol) else x for v, x in given.items()}
        self._dropped = {v: weakref.ref(x) for v, x in arrays.items() if isinstance(x, jax.Array)}

    def latest(self) -> tuple[Program, Mapping[Value, Data]]:
        alive = {v: x for v, ref in self._dropped.items() if (x := ref()) is not None}
        arrays = {v: x for v, x in alive.items() if not x.is_deleted()} | dict(self._kept)
        is_whole = arrays.keys() >= set(self._recorded.values_of(Kind.WEIGHT, Kind.CONSTANT))
        # A device that weights only start from must not be asked of whoever loads the file.
        if is_whole and len(self._recorded.devices) <= len(self._final.devices):
            return self._recorded, arrays
        return self._final, self._kept
