"""Checks on values, which compiled code cannot raise but can report.

An op calls `require`. Whoever compiles it collects a `Report` and raises after the run. Where
nobody does, as under a user's own `jax.jit`, the check is dropped.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxjax._types.defaults import setting
from maxjax.errors import MaxjaxError, OutOfRangeError
from maxjax.ops._dtypes import index_dtype


class Check(NamedTuple):
    error: type[MaxjaxError]
    op: str
    message: str


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Report:
    """The first check that failed: its number, from 1, and the value at fault."""

    status: Array
    checks: tuple[Check, ...] = field(metadata={"static": True})

    def raise_if_failed(self) -> None:
        if isinstance(self.status, jax.core.Tracer):
            return
        number, value = np.asarray(self.status).tolist()
        if number:
            check = self.checks[number - 1]
            error = check.error(check.message.replace("{}", str(value)))
            error._op = check.op
            raise error


@dataclass
class Collector:
    """Gathers the checks of the ops that are being traced."""

    op: str = ""
    checks: list[Check] = field(default_factory=list)
    status: Array | None = None

    def current_status(self) -> Array:
        return jnp.zeros(2, index_dtype()) if self.status is None else self.status

    def report(self) -> Report | None:
        return Report(self.current_status(), tuple(self.checks)) if self.checks else None


collector: ContextVar[Collector | None] = ContextVar("collector", default=None)


@contextmanager
def collecting(op: str = "", *, enabled: bool = True) -> Iterator[Collector]:
    found = Collector(op)
    with setting(collector, found if enabled else None):
        yield found


def require(
    ok: Any, message: str, value: Any = 0, error: type[MaxjaxError] = OutOfRangeError
) -> None:
    """Fails the run unless all of `ok` is true.

    `{}` in the message stands for an element of the integer `value` where `ok` is false.
    """
    found = collector.get()
    if found is None:
        return
    ok, value = jnp.broadcast_arrays(ok, jnp.asarray(value).astype(index_dtype()))
    culprit = jnp.max(value, where=~ok, initial=jnp.iinfo(value.dtype).min)
    found.checks.append(Check(error, found.op, message))
    failure = jnp.stack([jnp.asarray(len(found.checks), value.dtype), culprit])
    status = found.current_status()
    found.status = jnp.where((status[0] == 0) & ~ok.all(), failure, status)


def none_failed() -> Array | None:
    """Returns whether every check so far has passed, or None if there was none."""
    found = collector.get()
    return None if found is None or found.status is None else found.status[0] == 0


def checked_indices(indices: Array, size: Any, axis: int, argument: str = "indices") -> Array:
    """Requires integer indices to be in [-size, size), and wraps the negative ones.

    A bad index becomes `size`, which `mode="fill"` reads as NaN and `mode="drop"` skips.
    """
    signed = indices.astype(index_dtype())
    ok = (signed >= (0 if indices.dtype.kind == "u" else -size)) & (signed < size)
    require(ok, f"{argument} holds {{}}, out of range for axis {axis} of size {size}.", signed)
    return jnp.where(ok, jnp.where(signed < 0, signed + size, signed), size)
