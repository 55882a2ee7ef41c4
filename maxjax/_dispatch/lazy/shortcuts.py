"""Remembers how a lazy call was recorded, so that its like is recorded in a few steps."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from maxjax._dispatch.handles import Handle, new_tensor
from maxjax._dispatch.lazy.symbols import LazyCall, LazySymbol, Step
from maxjax._dispatch.recorder import Recorder
from maxjax._dispatch.shortcuts import MOST_SHORTCUTS, Key, Scalars, convert_scalars, scalars_among
from maxjax._dispatch.storage import Hold, Storage
from maxjax._types.defaults import chosen_dtype
from maxjax._types.dim import Length


class _Shortcut(NamedTuple):
    step: Step
    scalars: Scalars
    shape: tuple[Length, ...]
    dtype: np.dtype
    kind: object


_known: dict[Key, _Shortcut] = {}


def describe(operands: Sequence[Any], key: list[object]) -> Key | None:
    """Returns all that the recording depends on, or None if the call is unusual."""
    has_tensor = False  # else the default device would count too
    for x in operands:
        if (kind := type(x)) is float or kind is int:
            key += (kind, chosen_dtype.get())
            continue
        if not isinstance(x, Handle):
            return None
        has_tensor, value = True, x._storage.value
        if type(value) is LazySymbol and value.kind is not None:
            key.append(value.kind)
            continue
        try:
            key += (type(value), value.aval, value.sharding)
        except AttributeError:
            return None
    return tuple(key) if has_tensor else None


def repeat(key: Key, recorder: Recorder, operands: list[Any]) -> Handle | None:
    """Records a call as its like was recorded, if one was."""
    if (shortcut := _known.get(key)) is None:
        return None
    step, scalars, shape, dtype, kind = shortcut
    inputs = operands.copy()
    if scalars and not convert_scalars(scalars, inputs):
        return None
    for position, x in enumerate(inputs):
        if type(x) is not np.ndarray:
            x = inputs[position] = x._storage.snapshot()
            if type(x) is LazySymbol:
                x.uses += 1
    symbol = LazySymbol(shape, dtype, step.device, recorder, kind, LazyCall(step, inputs))
    storage = Storage(symbol, Hold.OWNED)
    symbol.holder = weakref.ref(storage)
    return new_tensor(storage)


def remember(key: Key | None, given: Sequence[object], result: Handle | list[Handle]) -> None:
    """Ties new symbols to their tensors, and keeps a plain call's recording under `key`."""
    for tensor in result if isinstance(result, list) else [result]:
        tensor._storage.value.holder = weakref.ref(tensor._storage)
    if key is None or isinstance(result, list):
        return
    symbol = result._storage.value
    step, inputs = symbol.call.step, symbol.call.inputs
    pairs = zip(given, inputs, strict=True)
    is_direct = all(x._storage.value is used for x, used in pairs if isinstance(x, Handle))
    if step.is_fusable and is_direct and (scalars := scalars_among(given, inputs)) is not None:
        if len(_known) >= MOST_SHORTCUTS:
            _known.clear()
        _known[key] = _Shortcut(step, scalars, symbol.shape, symbol.dtype, symbol.kind)
