"""Remembers how an eager call was carried out, so that its like goes straight to the executable.

Working that out takes about as long as XLA's dispatch. A shortcut decides nothing itself: any
call that it does not recognize takes the dispatcher's full route.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from maxjax._dispatch import eager
from maxjax._dispatch.handles import Handle
from maxjax._dispatch.operands import SAFE_SCALARS
from maxjax._kit.body import Data
from maxjax._kit.op import Op, Statics
from maxjax._types.defaults import chosen_dtype
from maxjax._types.device import DeviceRef

Key: TypeAlias = tuple[object, ...]

# Of each Python scalar among a call's operands: its position, its dtype, and its safe range.
Scalars: TypeAlias = tuple[tuple[int, np.dtype, float, float], ...]

MOST_SHORTCUTS = 1024


class Shortcut(NamedTuple):
    executable: Callable[..., eager.Outcome]
    x64: bool
    gives_tensors: bool
    scalars: Scalars

    def run(self, values: list[Data]) -> eager.Outcome:
        if not self.x64:
            return self.executable(*values)
        with jax.enable_x64(True):
            return self.executable(*values)


def convert_scalars(scalars: Scalars, values: list[Any]) -> bool:
    """Gives Python scalars their dtype, unless one may not fit it."""
    for position, dtype, low, high in scalars:
        if not low <= values[position] <= high:
            return False
        values[position] = np.array(values[position], dtype)
    return True


def scalars_among(given: Sequence[object], values: Sequence[Data]) -> Scalars | None:
    """Returns how the scalars became `values`, or None if an operand took more than that."""
    scalars = []
    for position, (x, value) in enumerate(zip(given, values, strict=True)):
        if type(x) in (int, float):
            if value.dtype not in SAFE_SCALARS:
                return None
            scalars.append((position, value.dtype, *SAFE_SCALARS[value.dtype]))
        elif not isinstance(x, Handle | jax.Array) and getattr(x, "dtype", None) != value.dtype:
            return None
    return tuple(scalars)


_known: dict[Key, Shortcut] = {}
find = _known.get


def describe(operands: Sequence[Any], key: list[object]) -> list[Data] | None:
    """Adds to `key` all that the route depends on, and returns the values; or None if unusual."""
    values = []
    for x in operands:
        kind = type(x)
        if kind is float or kind is int:
            key += (kind, chosen_dtype.get())
        elif kind is np.ndarray:
            key += (kind, x.shape, x.dtype)
            x = x.copy()  # the call may still be running when its caller refills the array
        else:
            if isinstance(x, Handle):
                x = x._storage.value
            try:
                key += (kind, x.aval, x.sharding)
            except AttributeError:
                return None
        values.append(x)
    return values


def remember(
    key: Key,
    op: Op,
    statics: Statics,
    given: Sequence[object],
    values: Sequence[Data],
    device: DeviceRef | None,
    x64: bool,
    gives_tensors: bool,
) -> None:
    """Keeps the route of a call that has run on `values`, if no step of it looked at data."""
    executable = eager.executable_for(op, statics, values, device, x64, op.updates > 0)
    if (executable.long_integers and not x64) or (scalars := scalars_among(given, values)) is None:
        return
    if len(_known) >= MOST_SHORTCUTS:
        _known.clear()
    _known[key] = Shortcut(executable.run, x64, gives_tensors, scalars)
