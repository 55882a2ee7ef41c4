"""The recorder of `F.lazy()`, whose nodes run one by one, eagerly, when a value is needed."""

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
from maxjax._dispatch.donation import exclusively
from maxjax._dispatch.nodes import Node, SizeOperand, Symbol
from maxjax._dispatch.recorder import Recorder, counts_behind, expand
from maxjax._dispatch.storage import Handle, Storage, copy_of, location
from maxjax._kit.body import at_the_call
from maxjax._kit.checks import Report
from maxjax._kit.moving import copy
from maxjax._kit.op import Op, Spec
from maxjax._kit.packed import pack
from maxjax._kit.signature import map_sizes
from maxjax._types.defaults import jax_default_device, setting
from maxjax._types.device import DeviceRef
from maxjax._types.dim import evaluate, names_in
from maxjax.errors import MaxjaxError, UsageError

_realizing = threading.RLock()


@dataclass(eq=False, slots=True, repr=False)
class LazySymbol(Symbol):
    """A lazy value. It drops its node once computed, which frees what only the node needed."""

    node: Node | None = None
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
        return LazySymbol(spec.shape, spec.dtype, spec.device, self)

    def constant(self, array: Any) -> LazySymbol:
        symbol = self.new_symbol(Spec(array.shape, array.dtype, location(array)))
        symbol.array = array
        return symbol

    def read(self, storage: Storage) -> Any:
        value = storage.value
        is_foreign = isinstance(value, Symbol) and value.recorder is not self
        if is_foreign and (not isinstance(value, LazySymbol) or names_in(value.shape)):
            storage.read()  # another block's names mean nothing here
        return storage.snapshot()

    def record_update(
        self, op: Op, statics: tuple[Any, ...], operands: Sequence[Any], device: DeviceRef | None
    ) -> list[Symbol]:
        storages = [x._storage for x in operands if isinstance(x, Handle)]
        owned = [s.is_owned and storages.count(s) == 1 for s in storages[: op.updates]]
        results = super().record_update(op, statics, operands, device)
        node = cast(Any, results[0]).node
        for position in itertools.compress(range(op.updates), owned):
            if not isinstance(node.inputs[position], LazySymbol):
                node.inputs[position] = self.constant(node.inputs[position])
            node.inputs[position].exclusive = True
        return results

    def write(self, storage: Storage, symbol: Symbol) -> None:
        storage.replace(symbol)
        self.stored.append(weakref.ref(storage))

    def keep(self, node: Node) -> None:
        if node.op.has_effect:
            self.effects.append(node.outputs[0])
        for symbol in node.outputs:
            assert isinstance(symbol, LazySymbol)
            symbol.node = node

    def value_of(self, symbol: Symbol) -> Any:
        assert isinstance(symbol, LazySymbol)
        if self.is_open and not symbol.real:
            raise UsageError(
                "a tensor's values cannot be read inside the F.lazy() block or F.functional "
                "body that made it.\nRead them after it ends."
            )
        return realize(symbol)


def realize(target: LazySymbol, *, reveal: bool = True) -> Any:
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
                if symbol.node is not None:
                    _run(symbol.node, reveal)
                symbol.real |= reveal
                path.pop()
        except MaxjaxError as error:
            for symbol, _ in path:
                _cancel_store(symbol)
            raise at_the_call(error)  # noqa: B904
    return target.array


def _counts(node: Node) -> dict[str, LazySymbol]:
    return counts_behind(node.names, node.outputs[0].recorder.bindings)


def _needs(symbol: LazySymbol) -> Iterator[LazySymbol]:
    inputs = [*symbol.node.inputs, *_counts(symbol.node).values()] if symbol.node else []
    return (x for x in inputs if isinstance(x, LazySymbol))


def _run(node: Node, reveal: bool) -> None:
    counts = {name: count.array.item() for name, count in _counts(node).items()}
    bindings = node.outputs[0].recorder.bindings
    statics, inputs = map_sizes(
        (node.statics, tuple(node.inputs)), lambda dim: evaluate(expand(dim, bindings), counts)
    )
    operands = [
        x.array if isinstance(x, LazySymbol) else x.evaluate() if type(x) is SizeOperand else x
        for x in inputs
    ]
    for position, x in enumerate(node.inputs[: node.op.updates]):
        packed = pack(operands[position])
        is_ours = packed is not operands[position] or getattr(x, "exclusive", False)
        operands[position] = packed if is_ours else copy_of(packed)
    device = None if node.device == jax_default_device() else node.device
    donated = list(map(Storage, operands[: node.op.updates]))

    def compute() -> Report | None:
        result, report = eager.run(node.op, statics, operands, device, True, bool(donated))
        if report and not donated:
            report.raise_if_failed()
        arrays = result if isinstance(result, list) else [result]
        for symbol, array in zip(node.outputs, arrays, strict=True):
            assert isinstance(symbol, LazySymbol)
            symbol.array, symbol.real, symbol.shape, symbol.node = array, reveal, array.shape, None
        node.outputs = []
        return report

    report = exclusively(donated, compute) if donated else compute()
    if report and donated:  # a failed store wrote nothing, so its result is good
        report.raise_if_failed()


def _cancel_store(symbol: LazySymbol) -> None:
    """Lets a tensor keep its old value when what was to be stored in it cannot be computed."""
    node = symbol.node
    if node is not None and (position := node.outputs.index(symbol)) < node.op.updates:
        symbol.node = Node(copy, (1, None), [node.inputs[position]], [symbol], node.device, (), "")
