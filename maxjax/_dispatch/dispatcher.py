"""The one place that decides whether a call is run or recorded, and what it returns."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from maxjax._dispatch import eager, mode, shortcuts
from maxjax._dispatch.donation import exclusively
from maxjax._dispatch.nodes import SizeOperand
from maxjax._dispatch.operands import convert_operands, narrow_float_exceeded
from maxjax._dispatch.recorder import size_is_needed
from maxjax._dispatch.storage import Handle, Hold, Storage, explain_loss, is_sharded, location
from maxjax._kit.body import at_the_call
from maxjax._kit.checks import Report
from maxjax._kit.moving import convert, transfer
from maxjax._kit.op import Op
from maxjax._kit.roles import Role
from maxjax._kit.shapes import as_size, is_tensor, unwrapped
from maxjax._kit.signature import Signature, signature_of
from maxjax._types.defaults import chosen_device
from maxjax._types.device import DeviceRef
from maxjax._types.dim import SymbolicDim, names_in
from maxjax.errors import DeviceError, MaxjaxError, UsageError


class Dispatcher:
    def __init__(self, tensor_class: type[Handle]) -> None:
        self.tensor: Callable[[Storage], Any] = tensor_class._over

    def call(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            signature = signature_of(op.function)
            statics, operands = signature.split(args, kwargs)
            current, trace = mode.current.get(), mode.current_trace()
            if current is not None and current.trace != trace:
                current = None
            key = None
            if trace is None and (current is None or current.recorder is None) and mode.no_mesh():
                parts = [op, statics, current]
                if values := shortcuts.describe(operands, parts):
                    shortcut = shortcuts.find(key := tuple(parts))
                    if shortcut and (not shortcut.scalars or shortcut.convert_scalars(values)):
                        if op.updates:
                            return self._wrap(_update(op, operands, values, shortcut), op, None)
                        return self._repeat(shortcut, op, values)
            return self._route(op, signature, statics, operands, current, trace, key)
        except MaxjaxError as error:
            error._op = error._op or op.name
            raise at_the_call(error)  # noqa: B904
        except (RuntimeError, ValueError) as error:
            explain_loss(error)
            raise

    def _repeat(self, shortcut: shortcuts.Shortcut, op: Op, values: list[Any]) -> Any:
        result, report = shortcut.run(values)
        if report is not None:
            report.raise_if_failed()
        return self._wrap(result, op, None) if shortcut.gives_tensors else result

    def _route(
        self,
        op: Op,
        signature: Signature,
        statics: tuple[Any, ...],
        given: list[Any],
        current: mode.Mode | None,
        trace: Any,
        key: tuple[Any, ...] | None,
    ) -> Any:
        operands = list(map(unwrapped, given))
        if any(map(operator.is_not, operands, given)):
            given, key = operands, None
        handles = arrays = 0
        for x in operands:
            if isinstance(x, Handle):
                handles += 1
            elif isinstance(x, jax.Array):
                arrays += 1
        gives_tensors = current is not None or not gives_arrays(operands)
        has_others = handles + arrays < len(operands)
        if has_others:
            parameters = signature.operand_parameters(statics)
            takes_float32 = not (
                op.updates or any(p.role is Role.DTYPE for p in signature.parameters)
            )
            if takes_float32 and (narrow := narrow_float_exceeded(operands, parameters, op.widens)):
                return self._in_float32(op, signature, statics, operands, narrow)
            weak = handles > 0 and gives_tensors
            operands = convert_operands(
                operands, parameters, arrays_are_weak=weak, widens=op.widens
            )

        if current is not None and (recorder := current.recorder) is not None:
            device = self._bring_together(op, signature, statics, operands)
            record = recorder.record_update if op.updates else recorder.record
            return self._wrap(record(op, statics, operands, device), op, trace)

        values = _values(operands) if handles or has_others else operands
        device = None
        if trace is None and not _are_together(signature, statics, values, handles + arrays):
            device = self._bring_together(op, signature, statics, operands)
            values, key = _values(operands), None
        if op.updates and trace is None:
            result = _update(op, operands, values, _Donating(op, statics))
            if key is not None:
                shortcuts.remember(key, op, statics, given, values, True, gives_tensors)
        elif op.updates:
            result = _update_traced(op, statics, operands, values, trace)
        else:
            if op.spans_devices:  # its results may be in its operands' memory
                pairs = zip(operands, values, strict=True)
                values = [x._storage.snapshot() if isinstance(x, Handle) else v for x, v in pairs]
            x64 = gives_tensors and trace is None and (current is None or current.x64)
            result, report = eager.run(op, statics, values, device, x64)
            if key is not None and not op.spans_devices:
                shortcuts.remember(key, op, statics, given, values, x64, gives_tensors)
            if report is not None:
                report.raise_if_failed()
        return self._wrap(result, op, trace) if gives_tensors else result

    def _in_float32(
        self,
        op: Op,
        signature: Signature,
        statics: tuple[Any, ...],
        operands: list[Any],
        narrow: np.dtype,
    ) -> Any:
        """Makes a call with a scalar that its peers' dtype cannot hold, and rounds its result."""

        def cast(x: Any, old: object, new: object) -> Any:
            if isinstance(x, list):
                return [cast(item, old, new) for item in x]
            is_cast = is_tensor(x) and _described(x).dtype == old
            return self.call(convert, (x, new), {}) if is_cast else x

        if not gives_arrays(operands) and mode.active() is None:
            return mode.giving_tensors(self._in_float32, op, signature, statics, operands, narrow)
        peers = [parameter.is_peer for parameter in signature.operand_parameters(statics)]
        wider = [
            cast(x, narrow, np.float32) if p else x for x, p in zip(operands, peers, strict=True)
        ]
        result = self._route(
            op, signature, statics, wider, mode.active(), mode.current_trace(), None
        )
        return cast(result, np.float32, narrow)

    def _wrap(self, result: Any, op: Op, trace: Any) -> Any:
        hold = Hold.SHARED if op.spans_devices else Hold.OWNED  # only XLA promises fresh memory
        if isinstance(result, list):
            return [self.tensor(Storage(x, hold, trace)) for x in result[op.updates :]]
        return self.tensor(Storage(result, hold, trace))

    def _bring_together(
        self, op: Op, signature: Signature, statics: tuple[Any, ...], operands: list[Any]
    ) -> DeviceRef | None:
        """Returns the call's device, or None if JAX may choose it.

        Operands are moved only to a device that the call names, or if they are scalar indices.
        """
        parameters = signature.operand_parameters(statics)
        places = {i: place for i, x in enumerate(operands) if (place := _pinned_to(x))}
        device = signature.device(statics)
        if op.spans_devices:
            return next(iter(places.values()), None)
        if not places:
            spread = any(is_sharded(_described(x)) for x in operands)
            return device or (None if spread else chosen_device.get())
        first = min(places, key=lambda i: not parameters[i].is_peer)
        for i, place in places.items():
            if place == (device or places[first]):
                continue
            if not device and (parameters[i].is_peer or _described(operands[i]).shape != ()):
                raise DeviceError(
                    f"{parameters[first].name} is on {places[first]} but {parameters[i].name} is "
                    f"on {place}.\nNothing moves by itself: use .to(device) or F.transfer_to."
                )
            operands[i] = self.call(transfer, (operands[i], device or places[first]), {})
        return device or (places[first] if mode.current_recorder() else None)

    def settle_size(self, argument: str, declared: Any, measure: Callable[[], Any]) -> Any:
        recorder = mode.current_recorder()
        if recorder is not None:
            return recorder.settle_size(argument, declared, measure)
        size = None if declared is None else as_size(declared)
        if not (size is None or isinstance(size, SymbolicDim)):
            return size
        measured = measure()
        if not is_tensor(measured):
            return as_size(measured)
        count = measured._storage.read() if isinstance(measured, Handle) else measured
        if isinstance(count, jax.core.Tracer):
            raise size_is_needed(argument, "as an int under jax.jit and the like")
        return int(count.item())


def gives_arrays(operands: Sequence[Any]) -> bool:
    """Whether a call on these operands returns `jax.Array`s, and not Tensors."""
    if mode.active() is not None:
        return False
    if any(isinstance(x, jax.Array) for x in operands):
        return True
    return mode.current_trace() is not None and not any(isinstance(x, Handle) for x in operands)


def _described(x: Any) -> Any:
    return x._described if isinstance(x, Handle) else x


def _pinned_to(x: Any) -> DeviceRef | None:
    """Returns an operand's device, unless it follows the others or is on several."""
    if isinstance(x, jax.core.Tracer) or not isinstance(x, Handle | jax.Array):
        return None
    if is_sharded(_described(x)) or (isinstance(x, jax.Array) and not x.committed):
        return None
    return location(_described(x))


def _are_together(
    signature: Signature, statics: tuple[Any, ...], values: Sequence[Any], placed: int
) -> bool:
    """A quick test for the usual call, whose result goes where all its operands are."""
    if not placed or signature.device(statics):
        return False
    if placed == 1:
        return True
    first = None
    for value in values:
        sharding = getattr(value, "sharding", first)
        if first is not None and sharding is not first and sharding != first:
            return False
        first = sharding
    return True


def _values(operands: Sequence[Any]) -> list[Any]:
    values = []
    for x in operands:
        if type(x) is SizeOperand:
            raise eager.unknown_dim(names_in(x.sizes)[0])
        values.append(x._storage.read() if isinstance(x, Handle) else x)
    return values


class _Donating(NamedTuple):
    op: Op
    statics: tuple[Any, ...]

    def run(self, values: list[Any]) -> tuple[Any, Report | None]:
        return eager.run(self.op, self.statics, values, None, True, donate=True)


def _update(
    op: Op, operands: Sequence[Any], values: list[Any], runner: _Donating | shortcuts.Shortcut
) -> list[Any]:
    """Runs an op that stores into its leading operands, in place."""
    held = {i: x._storage for i, x in enumerate(operands) if isinstance(x, Handle)}
    storages = [held[position] for position in range(op.updates)]

    def store() -> tuple[list[Any], Report | None]:
        for position, storage in held.items():  # again, now that no other thread stores
            values[position] = storage.snapshot() if storage.is_borrowed else storage.value
        for position, storage in enumerate(storages):
            values[position] = storage.claim(beside=values)
        results, report = runner.run(values)
        for storage, result in zip(storages, results, strict=False):
            storage.replace(result)
        return results, report

    results, report = exclusively(storages, store)
    if report is not None:
        report.raise_if_failed()
    return results


def _update_traced(
    op: Op, statics: tuple[Any, ...], operands: Sequence[Any], values: list[Any], trace: Any
) -> list[Any]:
    storages = [destination._storage for destination in operands[: op.updates]]
    if any(storage.trace != trace for storage in storages):
        raise UsageError(
            "the destination comes from outside this JAX transform, so the store would be "
            "lost.\nPass the tensor in as an argument, and return it."
        )
    results, report = eager.run(op, statics, values, None, False)
    for storage, result in zip(storages, results, strict=False):
        storage.value = result
    if report is not None:
        report.raise_if_failed()
    return results
