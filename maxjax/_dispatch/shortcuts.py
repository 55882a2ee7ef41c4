"""Remembers how an eager call was carried out, so that its like goes straight to the executable.

Working that out takes about as long as XLA's dispatch. A shortcut decides nothing itself: any
call that it does not recognize takes the dispatcher's full route.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from maxjax._dispatch import eager
from maxjax._dispatch.operands import SAFE_SCALARS
from maxjax._dispatch.storage import Handle
from maxjax._kit.checks import Report
from maxjax._kit.op import Op
from maxjax._types.defaults import chosen_dtype

_MOST_SHORTCUTS = 1024


class Shortcut(NamedTuple):
    executable: Callable[..., Any]
    x64: bool
    gives_tensors: bool
    scalars: tuple[tuple[int, np.dtype, Any, Any], ...]  # position, dtype, and the range it takes

    def run(self, values: list[Any]) -> tuple[Any, Report | None]:
        if not self.x64:
            return self.executable(*values)
        with jax.enable_x64(True):
            return self.executable(*values)

    def convert_scalars(self, values: list[Any]) -> bool:
        """Gives Python scalars their dtype, unless one may not fit it."""
        for position, dtype, low, high in self.scalars:
            if not low <= values[position] <= high:
                return False
            values[position] = np.array(values[position], dtype)
        return True


_known: dict[tuple[Any, ...], Shortcut] = {}
find = _known.get


def describe(operands: Sequence[Any], key: list[Any]) -> list[Any] | None:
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
    key: tuple[Any, ...],
    op: Op,
    statics: tuple[Any, ...],
    given: Sequence[Any],
    values: Sequence[Any],
    x64: bool,
    gives_tensors: bool,
) -> None:
    """Keeps the route of a call that has run on `values`, if no step of it looked at data."""
    executable = eager.executable_for(op, statics, values, None, x64, op.updates > 0)
    if executable.long_integers and not x64:
        return
    scalars = []
    for position, (x, value) in enumerate(zip(given, values, strict=True)):
        if type(x) in (int, float):
            if value.dtype not in SAFE_SCALARS:
                return
            scalars.append((position, value.dtype, *SAFE_SCALARS[value.dtype]))
        elif not isinstance(x, Handle | jax.Array) and getattr(x, "dtype", None) != value.dtype:
            return
    if len(_known) >= _MOST_SHORTCUTS:
        _known.clear()
    _known[key] = Shortcut(executable.run, x64, gives_tensors, tuple(scalars))
