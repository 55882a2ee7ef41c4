"""Looks at what the current graph has recorded, to spare each layer a transfer or a repeat."""

from collections.abc import Callable, Hashable

import numpy as np

from maxjax._dispatch import mode
from maxjax._dispatch.calls import Symbol
from maxjax._dispatch.handles import described, view
from maxjax._dispatch.storage import Storage
from maxjax._graph.recorder import GraphRecorder
from maxjax._graph.value import TensorValue
from maxjax._kit.moving import copy, transfer
from maxjax._types.device import DeviceRef


def _graph_recorder() -> GraphRecorder | None:
    """It is None in a branch or a loop too, whose values the graph around it cannot use."""
    recorder = mode.current_recorder()
    return recorder if isinstance(recorder, GraphRecorder) else None


def _original(x: TensorValue) -> object:
    """Returns what `x` is a copy of, however often it has been moved."""
    value: object = described(x)
    recorder = _graph_recorder()
    for call in reversed(recorder.calls if recorder else []):
        if call.op in (copy, transfer) and call.outputs[0] is value:
            value = call.inputs[0]
    return value


def index_on(device: DeviceRef, index: TensorValue) -> int | TensorValue:
    """Returns a scalar as an int if it is a constant, and otherwise on a device."""
    original = _original(index)
    return int(original.item()) if isinstance(original, np.ndarray) else index.to(device)


def back_on(device: DeviceRef, x: TensorValue) -> TensorValue:
    """Returns `x` on a device, without a transfer if it came from there."""
    if isinstance(original := _original(x), Symbol) and original.device == device:
        return view(TensorValue, Storage(original))
    return x.to(device)


def once(make: Callable[[], TensorValue], *operands: TensorValue, key: Hashable) -> TensorValue:
    """Calls `make`, unless the graph has done so for these operands and this key."""
    recorder, symbols = _graph_recorder(), tuple(map(described, operands))
    if recorder is None or not all(isinstance(x, Symbol) for x in symbols):
        return make()
    return recorder.graph._once(symbols[0], make, (key, *symbols))
