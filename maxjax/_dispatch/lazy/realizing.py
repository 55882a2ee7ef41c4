"""Computes a lazy value: runs the calls that it needs, in the order in which they were made."""

import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from maxjax._dispatch import eager, mode
from maxjax._dispatch.calls import expand
from maxjax._dispatch.donation import exclusively
from maxjax._dispatch.lazy.symbols import LazyCall, LazySymbol
from maxjax._dispatch.storage import Storage, copy_of
from maxjax._ir.program import SizeOperand
from maxjax._kit.body import as_list
from maxjax._kit.checks import Report
from maxjax._kit.moving import copy
from maxjax._kit.packed import Stored, pack
from maxjax._kit.signature import map_sizes
from maxjax._types.defaults import jax_default_device
from maxjax._types.dim import evaluate
from maxjax.errors import MaxjaxError, at_the_call

_realizing = threading.RLock()


def realize(target: LazySymbol, *, reveal: bool = True) -> Stored:
    """Computes a symbol and what it needs. `reveal` makes their tensors real."""
    with _realizing:
        if target.call is not None:
            with jax.core.eval_context():
                pending = _needed_for(target, reveal)
                try:
                    _run_all(pending, reveal)
                except MaxjaxError as error:
                    _cancel_stores(pending)
                    raise at_the_call(error)  # noqa: B904
        target.real |= reveal
        return target.array


def defer(symbol: LazySymbol, call: LazyCall) -> None:
    """Frees a symbol's array. The call gives the same values again if they are needed."""
    with _realizing:
        symbol.call, symbol.array = call, None


def _needed_for(target: LazySymbol, reveal: bool) -> deque[LazySymbol]:
    """Returns one output of each call that must run."""
    found: dict[int, LazySymbol] = {}
    reached: list[object] = [target]
    for x in reached:
        if type(x) is not LazySymbol:
            continue
        if (call := x.call) is None:
            x.real |= reveal
        elif call.serial not in found:
            found[call.serial] = x
            reached += call.inputs
            if call.counts:
                reached += call.counts.values()
    return deque([found[serial] for serial in sorted(found)])


def _run_all(pending: deque[LazySymbol], reveal: bool) -> None:
    """Drops each symbol once it is computed, so that its array lives only while it is needed."""
    while pending:
        if call := pending[0].call:
            run = _run_off_mesh if call.is_off_mesh and not mode.no_mesh() else _run
            run(call, call.siblings or [pending[0]], reveal)
        pending.popleft()


def _run_off_mesh(call: LazyCall, outputs: list[LazySymbol], reveal: bool) -> None:
    """A mesh is set for one thread, which cannot leave it while it is within `jax.shard_map`."""
    with ThreadPoolExecutor(1) as other:
        other.submit(_run, call, outputs, reveal).result()


def _run(call: LazyCall, outputs: list[LazySymbol], reveal: bool) -> None:
    op, device = call.op, outputs[0].device
    counts = {name: count.array.item() for name, count in (call.counts or {}).items()}
    bindings = outputs[0].recorder.bindings
    statics, inputs = map_sizes(
        (call.statics, tuple(call.inputs)), lambda dim: evaluate(expand(dim, bindings), counts)
    )
    operands: list[Any] = [
        x.array if isinstance(x, LazySymbol) else x.evaluate() if type(x) is SizeOperand else x
        for x in inputs
    ]
    for position, x in enumerate(call.inputs[: op.updates]):
        packed = pack(operands[position])
        is_ours = packed is not operands[position] or getattr(x, "exclusive", False)
        operands[position] = packed if is_ours else copy_of(packed)
    donated = list(map(Storage, operands[: op.updates]))

    def compute() -> Report | None:
        place = None if device == jax_default_device() else device
        result, report = eager.run(op, statics, operands, place, True, bool(donated))
        if report and not donated:
            report.raise_if_failed()
        for symbol, array in zip(outputs, as_list(result), strict=True):
            symbol.array, symbol.shape, symbol.call = array, array.shape, None
            symbol.real |= reveal
        return report

    report = exclusively(donated, compute) if donated else compute()
    if report and donated:  # a failed store wrote nothing, so its result is good
        report.raise_if_failed()


def _cancel_stores(pending: deque[LazySymbol]) -> None:
    """Lets a tensor keep its old value where what was to be stored needs the call that failed."""
    failed = {pending[0]}
    for symbol in pending:
        if (call := symbol.call) is None:
            continue
        needs = (symbol, *call.inputs, *(call.counts or {}).values())
        if not any(isinstance(x, LazySymbol) and x in failed for x in needs):
            continue
        outputs = call.siblings or [symbol]
        failed.update(outputs)
        for new, old in zip(outputs[: call.op.updates], call.inputs, strict=False):
            new.call = LazyCall(copy, (1, None), [old], serial=call.serial)
