"""The one place that decides whether a call is run or recorded, and what it returns."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from maxjax._dispatch import eager, mode, shortcuts, updating
from maxjax._dispatch.calls import Symbol
from maxjax._dispatch.handles import Handle, described, new_tensor, unwrapped
from maxjax._dispatch.operands import Converted, convert_operands, narrow_float_exceeded
from maxjax._dispatch.recorder import Recorder, unknown_dim
from maxjax._dispatch.storage import Hold, Storage, explain_loss, is_sharded, location
from maxjax._dispatch.traced import heed
from maxjax._ir.program import SizeOperand
from maxjax._kit.body import Data, Result
from maxjax._kit.moving import NEEDS_FULL_LENGTH, convert, copy, rebinding, transfer
from maxjax._kit.op import Op, Statics
from maxjax._kit.roles import Role
from maxjax._kit.shapes import is_tensor
from maxjax._kit.signature import Signature, map_sizes, signature_of
from maxjax._types.defaults import chosen_device
from maxjax._types.device import DeviceRef
from maxjax._types.dim import limits_reached, names_in
from maxjax.errors import DeviceError, MaxjaxError, at_the_call, blame


def gives_arrays(operands: Iterable[object]) -> bool:
    """Whether a call on these operands returns `jax.Array`s, and not Tensors."""
    if mode.active() is not None:
        return False
    has_handle = False
    for x in operands:
        if isinstance(x, Handle):
            has_handle = True
        elif isinstance(x, jax.Array):
            return True
    return not has_handle and mode.current_trace() is not None


def dispatch(op: Op, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    """Runs or records a call, and returns its results but for the operands that it updates."""
    signature = signature_of(op.function)
    try:
        statics, operands = signature.split(args, kwargs)
        current, key = mode.current.get(), None
        is_eager = mode.current_trace() is None and mode.no_mesh()
        if is_eager and (current is None or current.recorder is None):
            parts = [op, statics, current]
            if values := shortcuts.describe(operands, parts):
                shortcut = shortcuts.find(key := tuple(parts))
                if shortcut and shortcuts.convert_scalars(shortcut.scalars, values):
                    result: Result
                    if op.updates:
                        result = updating.in_place(op, operands, values, shortcut.run)
                    else:
                        result, report = shortcut.run(values)
                        if report is not None:
                            report.raise_if_failed()
                    return _returned(op, result, shortcut.gives_tensors, None)
        return _route(op, signature, statics, operands, key)
    except MaxjaxError as error:
        raise at_the_call(blame(error, op.name))  # noqa: B904
    except (RuntimeError, ValueError) as error:
        explain_loss(error)
        raise


def _route(
    op: Op, signature: Signature, statics: Statics, given: list[object], key: shortcuts.Key | None
) -> object:
    plain = list(map(unwrapped, given))
    key = None if any(map(operator.is_not, plain, given)) else key
    gives_tensors = not gives_arrays(plain)
    operands: list[Converted] = [x for x in plain if isinstance(x, Handle | jax.Array)]
    placed = len(operands)
    if placed < len(plain):
        parameters = signature.operand_parameters(statics)
        keeps_dtype = op.updates or any(p.role is Role.DTYPE for p in signature.parameters)
        if not keeps_dtype and (narrow := narrow_float_exceeded(plain, parameters, op.widens)):
            return _in_float32(op, signature, statics, plain, narrow)
        weak = gives_tensors and any(isinstance(x, Handle) for x in operands)
        operands = convert_operands(plain, parameters, arrays_are_weak=weak, widens=op.widens)

    current, trace = mode.active(), mode.current_trace()
    if current is not None and current.recorder is not None:
        return _returned(op, _record(current.recorder, op, statics, operands), True, trace)

    values, device = _values(operands), None
    if trace is None and not _are_together(signature, statics, values, placed):
        device, moved = _bring_together(op, signature, statics, operands)
        is_repeatable = signature.device(statics) and all(map(operator.is_, moved, operands))
        operands, values, key = moved, _values(moved), key if is_repeatable else None
    x64 = trace is None and (bool(op.updates) or (gives_tensors and (not current or current.x64)))
    result: Result
    if op.updates and trace is None:
        donating = lambda values: eager.run(op, statics, values, None, x64, donate=True)  # noqa: E731
        result = updating.in_place(op, operands, values, donating)
    elif op.updates:
        result = updating.under_trace(op, statics, operands, values)
    else:
        if op.spans_devices:  # its results may be in its operands' memory
            pairs = zip(operands, values, strict=True)
            values = [x._storage.snapshot() if isinstance(x, Handle) else v for x, v in pairs]
        result, report = eager.run(op, statics, values, device, x64)
        heed(report)
    if key is not None and not op.spans_devices:
        shortcuts.remember(key, op, statics, given, values, device, x64, gives_tensors)
    return _returned(op, result, gives_tensors, trace)


def _returned(
    op: Op, result: Result | Symbol | list[Symbol], gives_tensors: bool, trace: mode.Trace
) -> Any:
    hold = Hold.SHARED if op.spans_devices else Hold.OWNED  # only XLA promises fresh memory
    if not isinstance(result, list):
        return new_tensor(Storage(result, hold, trace)) if gives_tensors else result
    results = result[op.updates :]
    return [new_tensor(Storage(x, hold, trace)) for x in results] if gives_tensors else results


def _record(
    recorder: Recorder, op: Op, statics: Statics, operands: list[Converted]
) -> Symbol | list[Symbol]:
    device, operands = _bring_together(op, signature_of(op.function), statics, operands)
    if op.spans_devices:  # it runs outside any program, so its operands come out of one
        operands = [
            x if isinstance(x, Handle | jax.Array) else dispatch(copy, (x,), {}) for x in operands
        ]
    record = recorder.record_update if op.updates else recorder.record
    try:
        return record(op, statics, operands, device)
    except MaxjaxError as error:
        # `x[:8]` may be shorter than 8. An op that needs all 8 gets them, checked in the run.
        full = [*operands[: op.updates], *map(_at_full_length, operands[op.updates :])]
        sized = map_sizes(statics, limits_reached)
        if sized == statics and all(map(operator.is_, full, operands)):
            raise
        try:
            return record(op, sized, full, device)
        except MaxjaxError:
            raise error from None


def _at_full_length(x: Converted) -> Converted:
    shape = described(x).shape
    if not isinstance(x, Handle) or (full := map_sizes(shape, limits_reached)) == shape:
        return x
    return dispatch(rebinding, (x, full, NEEDS_FULL_LENGTH), {})


def _in_float32(
    op: Op, signature: Signature, statics: Statics, operands: list[object], narrow: np.dtype
) -> object:
    """Makes a call with a scalar that its peers' dtype cannot hold, and rounds its result."""

    def cast(x: object, old: object, new: object) -> object:
        if isinstance(x, list):
            return [cast(item, old, new) for item in x]
        return dispatch(convert, (x, new), {}) if is_tensor(x) and described(x).dtype == old else x

    if not gives_arrays(operands) and mode.active() is None:
        return mode.giving_tensors(_in_float32, op, signature, statics, operands, narrow)
    pairs = zip(operands, signature.operand_parameters(statics), strict=True)
    wider = [cast(x, narrow, np.float32) if parameter.is_peer else x for x, parameter in pairs]
    return cast(_route(op, signature, statics, wider, None), np.float32, narrow)


def _bring_together(
    op: Op, signature: Signature, statics: Statics, operands: list[Converted]
) -> tuple[DeviceRef | None, list[Converted]]:
    """Returns the call's device, or None if JAX may choose it, and the operands there.

    Operands are moved only to a device that the call names, or if they are scalar indices.
    """
    parameters = signature.operand_parameters(statics)
    places = {i: place for i, x in enumerate(operands) if (place := pinned_to(x))}
    device = signature.device(statics)
    if op.spans_devices:
        return next(iter(places.values()), None), operands
    if not places:
        is_spread = any(is_sharded(described(x)) for x in operands)
        return device or (None if is_spread else chosen_device.get()), operands
    first, moved = min(places, key=lambda i: not parameters[i].is_peer), operands.copy()
    for i, place in places.items():
        if place == (device or places[first]):
            continue
        if not device and (parameters[i].is_peer or described(operands[i]).shape != ()):
            raise DeviceError(
                f"{parameters[first].name} is on {places[first]} but {parameters[i].name} is "
                f"on {place}.\nNothing moves by itself: use .to(device) or F.transfer_to."
            )
        moved[i] = dispatch(transfer, (operands[i], device or places[first]), {})
    return device or (places[first] if mode.current_recorder() else None), moved


def pinned_to(x: object) -> DeviceRef | None:
    """Returns an operand's device, unless it follows the others or is on several."""
    if isinstance(x, jax.core.Tracer) or not isinstance(x, Handle | jax.Array):
        return None
    if is_sharded(described(x)) or (isinstance(x, jax.Array) and not x.committed):
        return None
    return location(described(x))


def _are_together(
    signature: Signature, statics: Statics, values: Sequence[Data], placed: int
) -> bool:
    """Whether all operands are in one place and the call names no device: the usual case."""
    if not placed or signature.device(statics):
        return False
    return placed == 1 or len({x.sharding for x in values if hasattr(x, "sharding")}) < 2


def _values(operands: Sequence[Converted]) -> list[Data]:
    values: list[Data] = []
    for x in operands:
        if isinstance(x, SizeOperand):
            raise unknown_dim(names_in(x.sizes)[0])
        values.append(x._storage.read() if isinstance(x, Handle) else x)
    return values
