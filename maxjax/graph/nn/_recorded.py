"""Looks at what the current graph has recorded, to spare a model a transfer, a repeat or a cut."""

from collections.abc import Callable, Hashable

import numpy as np

from maxjax._dispatch import mode
from maxjax._dispatch.calls import Symbol
from maxjax._dispatch.handles import Handle, described, view
from maxjax._dispatch.storage import Storage
from maxjax._graph.recorder import GraphRecorder
from maxjax._graph.value import TensorValue
from maxjax._ir.rules import OpLike, body_of
from maxjax._kit.moving import copy, transfer
from maxjax._types.arrays import Shaped
from maxjax._types.device import DeviceRef
from maxjax.ops.rounding import cast


def _graph_recorder() -> GraphRecorder | None:
    """It is None in a branch or a loop too, whose values the graph around it cannot use."""
    recorder = mode.current_recorder()
    return recorder if isinstance(recorder, GraphRecorder) else None


def _history(x: Handle, *ops: OpLike) -> list[Shaped]:
    """Returns `x`, and then each value that these ops made the one before from."""
    values, bodies = [described(x)], set(map(body_of, ops))
    recorder = _graph_recorder()
    while recorder and isinstance(values[-1], Symbol):
        if (call := recorder.makers.get(values[-1])) is None or call.op.function not in bodies:
            break
        values.append(call.inputs[0])
    return values


def _original(x: TensorValue) -> Shaped:
    return _history(x, copy, transfer)[-1]


def index_on(device: DeviceRef, index: TensorValue) -> int | TensorValue:
    """Returns a scalar as an int if it is a constant, and otherwise on a device."""
    original = _original(index)
    return int(original.item()) if isinstance(original, np.ndarray) else index.to(device)


def back_on(device: DeviceRef, x: TensorValue) -> TensorValue:
    """Returns `x` on a device, without a transfer if it came from there."""
    if isinstance(original := _original(x), Symbol) and original.device == device:
        return view(TensorValue, Storage(original))
    return x.to(device)


def once(make: Callable[[], TensorValue], *operands: Handle, key: Hashable) -> TensorValue:
    """Calls `make`, unless the graph has done so for these operands and this key.

    A layer may cast and move an operand for itself: what counts is where that came from.
    """
    histories = [_history(x, copy, transfer, cast) for x in operands]
    recorder = _graph_recorder()
    if recorder is None or not all(isinstance(values[-1], Symbol) for values in histories):
        return make()
    recipes = ((values[-1], frozenset(x.dtype for x in values)) for values in histories)
    return recorder.graph._once(once, make, (key, *recipes))


def at_the_start(make: Callable[[], TensorValue], operand: TensorValue) -> TensorValue:
    """Records `make` before all other calls, if the one `operand` that it reads is an input.

    A size that depends on data cuts a program where it is computed. At the start, that is harmless.
    """
    recorder, source = _graph_recorder(), described(operand)
    if recorder is None or not isinstance(source, Symbol) or source in recorder.makers:
        return make()
    earlier = len(recorder.calls)
    result = make()
    recorder.calls[:] = recorder.calls[earlier:] + recorder.calls[:earlier]
    return result
