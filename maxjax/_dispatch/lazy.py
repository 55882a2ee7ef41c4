"""The recorder of `F.lazy()`, whose calls run one by one, eagerly, when a value is needed."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import jax

from maxjax._dispatch import eager, mode
from maxjax._dispatch.calls import Call, Recorded, Symbol, expand
from maxjax._dispatch.donation import exclusively
from maxjax._dispatch.handles import Handle
from maxjax._dispatch.operands import Converted
from maxjax._dispatch.recorder import Recorder
from maxjax._dispatch.storage import Storage, copy_of, location
from maxjax._ir.program import SizeOperand
from maxjax._kit.body import Data, as_list
from maxjax._kit.checks import Report
from maxjax._kit.moving import copy
from maxjax._kit.op import Op, Spec, Statics
from maxjax._kit.packed import Stored, pack
from maxjax._kit.signature import map_sizes
from maxjax._types.defaults import jax_default_device, resolve_device, setting
from maxjax._types.device import DeviceRef
from maxjax._types.dim import Dim, evaluate, names_in
from maxjax.errors import MaxjaxError, UsageError, at_the_call

_realizing = threading.RLock()


@dataclass(eq=False, slots=True, repr=False)
class LazySymbol(Symbol):
    """A lazy value. It drops its call once computed, which frees what only the call needed."""

    call: Call | None = None
    array: Any = None
    real: bool = False  # computed for the user, not only for a compiled model's sake
    exclusive: bool = False  # only a store reads it, so the store may donate it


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
        if call.op.has_effect:
            self.effects.append(call.outputs[0])
        for symbol in call.outputs:
            assert isinstance(symbol, LazySymbol)
            symbol.call = call

    def value_of(self, symbol: Symbol) -> Stored:
        assert isinstance(symbol, LazySymbol)
        if self.is_open and not symbol.real:
            raise UsageError(
                "a tensor's values cannot be read inside the F.lazy() block or F.functional "
                "body that made it.\nRead them after it ends. "
                "To give it to a JAX function, wrap that in F.from_jax."
            )
        return realize(symbol)


def realize(target: LazySymbol, *, reveal: bool = True) -> Stored:
    """Computes a symbol and what it needs, without recursion. `reveal` makes their tensors real."""
    with _realizing, jax.core.eval_context():
        path = [(target, _needs(target))]
        try:
            while path:
                symbol, needs = path[-1]
                need = next(needs, None)
                if need is not None:
                    path.append((need, _needs(need)))
                    continue
                if symbol.call is not None:
                    _run(symbol.call, reveal)
                symbol.real |= reveal
                path.pop()
        except MaxjaxError as error:
            for symbol, _ in path:
                _cancel_store(symbol)
            raise at_the_call(error)  # noqa: B904
    return target.array


def _counts(call: Call) -> dict[str, LazySymbol]:
    """Returns the counts that a call's named dims depend on."""
    bindings = call.outputs[0].recorder.bindings
    sources = names_in(expand(Dim(name), bindings) for name in call.names)
    return {name: x for name in sources if isinstance(x := bindings.get(name), LazySymbol)}


def _needs(symbol: LazySymbol) -> Iterator[LazySymbol]:
    inputs = [*symbol.call.inputs, *_counts(symbol.call).values()] if symbol.call else []
    return (x for x in inputs if isinstance(x, LazySymbol))


def _run(call: Call, reveal: bool) -> None:
    counts = {name: count.array.item() for name, count in _counts(call).items()}
    bindings = call.outputs[0].recorder.bindings
    statics, inputs = map_sizes(
        (call.statics, tuple(call.inputs)), lambda dim: evaluate(expand(dim, bindings), counts)
    )
    operands: list[Any] = [
        x.array if isinstance(x, LazySymbol) else x.evaluate() if type(x) is SizeOperand else x
        for x in inputs
    ]
    for position, x in enumerate(call.inputs[: call.op.updates]):
        packed = pack(operands[position])
        is_ours = packed is not operands[position] or getattr(x, "exclusive", False)
        operands[position] = packed if is_ours else copy_of(packed)
    device = None if call.outputs[0].device == jax_default_device() else call.outputs[0].device
    donated = list(map(Storage, operands[: call.op.updates]))

    def compute() -> Report | None:
        result, report = eager.run(call.op, statics, operands, device, True, bool(donated))
        if report and not donated:
            report.raise_if_failed()
        for symbol, array in zip(call.outputs, as_list(result), strict=True):
            assert isinstance(symbol, LazySymbol)
            symbol.array, symbol.real, symbol.shape, symbol.call = array, reveal, array.shape, None
        call.outputs = []
        return report

    report = exclusively(donated, compute) if donated else compute()
    if report and donated:  # a failed store wrote nothing, so its result is good
        report.raise_if_failed()


def _cancel_store(symbol: LazySymbol) -> None:
    """Lets a tensor keep its old value when what was to be stored in it cannot be computed."""
    call = symbol.call
    if call is not None and (position := call.outputs.index(symbol)) < call.op.updates:
        symbol.call = Call(copy, (1, None), [call.inputs[position]], [symbol], (), "")
