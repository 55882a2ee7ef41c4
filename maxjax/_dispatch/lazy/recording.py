"""The recorder of `F.lazy()`."""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from maxjax._dispatch import mode
from maxjax._dispatch.calls import Call, Recorded, Symbol
from maxjax._dispatch.handles import Handle
from maxjax._dispatch.lazy.realizing import realize
from maxjax._dispatch.lazy.symbols import LazyCall, LazySymbol, counts_for
from maxjax._dispatch.operands import Converted
from maxjax._dispatch.recorder import Recorder
from maxjax._dispatch.storage import Storage, location
from maxjax._kit.body import Data
from maxjax._kit.op import Op, Spec, Statics
from maxjax._kit.packed import Stored
from maxjax._types.defaults import resolve_device, setting
from maxjax._types.device import DeviceRef
from maxjax._types.dim import names_in
from maxjax.errors import UsageError


class LazyRecorder(Recorder):
    measures_unnamed_sizes = True

    def __init__(self) -> None:
        super().__init__()
        self.is_open = True
        self.effects: list[Symbol] = []
        self.stored: list[weakref.ref[Storage]] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        try:
            with setting(mode.current, mode.Mode(recorder=self, in_graph=True)):
                yield
        finally:
            self.is_open = False
        while self.effects:  # nobody will ask for what a print gives
            self.value_of(self.effects.pop(0))

    def new_symbol(self, spec: Spec) -> LazySymbol:
        return LazySymbol(spec.shape, spec.dtype, resolve_device(spec.device), self)

    def constant(self, array: Data) -> LazySymbol:
        symbol = self.new_symbol(Spec(array.shape, array.dtype, location(array)))
        symbol.array = array
        return symbol

    def read(self, storage: Storage) -> Recorded:
        value = storage.value
        is_foreign = isinstance(value, Symbol) and value.recorder is not self
        if is_foreign and (not isinstance(value, LazySymbol) or names_in(value.shape)):
            storage.read()  # another block's names mean nothing here
        return storage.snapshot()

    def record_update(
        self, op: Op, statics: Statics, operands: Sequence[Converted], device: DeviceRef | None
    ) -> list[Symbol]:
        storages = [x._storage for x in operands if isinstance(x, Handle)]
        owned = [s.is_owned and storages.count(s) == 1 for s in storages[: op.updates]]
        results = super().record_update(op, statics, operands, device)
        inputs = cast(Any, results[0]).call.inputs
        for position in itertools.compress(range(op.updates), owned):
            if not isinstance(inputs[position], LazySymbol):
                inputs[position] = self.constant(inputs[position])
            inputs[position].exclusive = True
        return results

    def write(self, storage: Storage, symbol: Symbol) -> None:
        storage.replace(symbol)
        self.stored.append(weakref.ref(storage))

    def keep(self, call: Call) -> None:
        outputs = cast(list[LazySymbol], call.outputs)
        if not outputs:  # as when an empty axis is split
            return
        if call.op.has_effect:
            self.effects.append(outputs[0])
        counts = counts_for(call.names, outputs[0])
        kept = LazyCall(
            call.op, call.statics, call.inputs, outputs if outputs[1:] else None, counts
        )
        for symbol in outputs:
            symbol.call = kept

    def value_of(self, symbol: Symbol) -> Stored:
        assert isinstance(symbol, LazySymbol)
        if self.is_open and not symbol.real:
            raise UsageError(
                "a tensor's values cannot be read inside the F.lazy() block or F.functional "
                "body that made it.\nRead them after it ends. "
                "To give it to a JAX function, wrap that in F.from_jax."
            )
        return realize(symbol)
