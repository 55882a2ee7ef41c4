"""Checks on values, which compiled code cannot raise but can report.

An op calls `require`. Whoever compiles it collects a `Report` and raises after the run. Where
nobody does, as under a user's own `jax.jit`, the check is dropped.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from maxjax._kit.dtypes import index_dtype
from maxjax._kit.padding import true_size
from maxjax._kit.shapes import is_static
from maxjax._types.arrays import Shaped
from maxjax._types.defaults import setting
from maxjax.errors import MaxjaxError, OutOfRangeError, blame, reword


class Check(NamedTuple):
    error: type[MaxjaxError]
    op: str
    message: str


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Report:
    """The first check that failed: its number, from 1, and the value at fault.

    A program on several devices gives those two for each.
    """

    status: Array
    checks: tuple[Check, ...] = field(metadata={"static": True})

    def failure(self) -> MaxjaxError | None:
        if isinstance(self.status, jax.core.Tracer):
            return None
        rows = np.asarray(self.status).reshape(-1, 2).tolist()
        number, value = min(rows, key=lambda row: (row[0] == 0, row[0]))
        if not number:
            return None
        check = self.checks[number - 1]
        return blame(check.error(check.message.replace("{}", str(value))), check.op)

    def raise_if_failed(self, change: Callable[[str], str] = str, *, may_wait: bool = True) -> None:
        """`change` edits the message. If it `may_wait`, `postponing` puts this off."""
        if may_wait and (later := _postponed.get()) is not None:
            later.append((self, change))
        elif (error := self.failure()) is not None:
            reword(error, change)
            raise error


Postponed: TypeAlias = list[tuple[Report, Callable[[str], str]]]
_postponed: ContextVar[Postponed | None] = ContextVar("postponed", default=None)


def postponing(later: Postponed) -> AbstractContextManager[object]:
    """Has the calls in a block leave their reports in a list, and not wait for their device."""
    return setting(_postponed, later)


def fetched(result: Shaped, later: Postponed) -> np.ndarray:
    """Waits once for a result and the reports before it, and raises the first that has failed."""
    values, statuses = jax.device_get((result, [report.status for report, _ in later]))
    for status, (report, change) in zip(statuses, later, strict=True):
        Report(status, report.checks).raise_if_failed(change, may_wait=False)
    return cast(np.ndarray, values)


class Collector:
    """Gathers the checks of the ops that are being traced.

    They are folded into a status only when one is asked for. Folding each at once makes XLA
    copy the whole chain into every store that depends on it.
    """

    def __init__(self, op: str = "") -> None:
        self.op = op
        self.checks: list[Check] = []
        self.shared = 0  # how many of them the other ranks have been told of
        self.is_consulted = False  # an op has added a check, or depends on the earlier ones
        self.resume(None)

    def resume(self, status: Array | None) -> None:
        """Goes on from a status that came into, or out of, a branch or a loop."""
        self._status = status
        self._pending: list[tuple[Array, int, Array]] = []
        self.passed = None if status is None else status[0] == 0

    def add(self, check: Check, ok: Array, culprit: Array) -> None:
        self.checks.append(check)
        self._pending.append((ok, len(self.checks), culprit))
        self.passed = ok if self.passed is None else self.passed & ok

    def status(self) -> Array:
        number = value = jnp.zeros((), index_dtype())
        for ok, failed, culprit in reversed(self._pending):
            number, value = jnp.where(ok, number, failed), jnp.where(ok, value, culprit)
        latest = jnp.stack([number, value])
        earlier = self._status
        return latest if earlier is None else jnp.where(earlier[0] == 0, latest, earlier)

    def report(self) -> Report | None:
        return Report(self.status(), tuple(self.checks)) if self.checks else None


collector: ContextVar[Collector | None] = ContextVar("collector", default=None)


def consult() -> Collector | None:
    """Returns the collector, for an op's body."""
    if (found := collector.get()) is not None:
        found.is_consulted = True
    return found


@contextmanager
def collecting(op: str = "", *, enabled: bool = True) -> Iterator[Collector]:
    found = Collector(op)
    with setting(collector, found if enabled else None):
        yield found


def require(
    ok: ArrayLike, message: str, value: ArrayLike = 0, error: type[MaxjaxError] = OutOfRangeError
) -> None:
    """Fails the run unless all of `ok` is true.

    `{}` in the message stands for an element of the integer `value` where `ok` is false.
    """
    found = consult()
    if found is None:
        return
    ok, value = jnp.broadcast_arrays(ok, jnp.asarray(value).astype(index_dtype()))
    if ok.ndim:
        ok, value = ok.all(), jnp.max(value, where=~ok, initial=jnp.iinfo(value.dtype).min)
    found.add(Check(error, found.op, message), ok, value)


def absorb(report: Report) -> None:
    """Makes the checks of a program that has run within this one its own."""
    if (found := consult()) is not None:
        failed, culprit = report.status.astype(index_dtype())
        for number, check in enumerate(report.checks, 1):
            found.add(check, failed != number, culprit)


def none_failed() -> Array | None:
    """Returns whether every check so far has passed, or None if there was none."""
    found = consult()
    return None if found is None else found.passed


def checked_indices(indices: Array, size: int, axis: int, argument: str = "indices") -> Array:
    """Requires integer indices to be in [-size, size), and wraps the negative ones.

    A bad index becomes `size`, which `mode="fill"` reads as NaN and `mode="drop"` skips.
    """
    signed = indices.astype(index_dtype())
    end = true_size(size)
    ok = (signed >= (0 if indices.dtype.kind == "u" else -end)) & (signed < end)
    message = f"{argument} holds {{}}, out of range for axis {axis} of size {size}."
    if signed.ndim and is_static(size) and size > 0:
        # 0 is in range, so one reduction tells whether an index is bad, and which. Negated and
        # unsigned, the first one past the end is the highest.
        bad = jnp.where(ok, 0, -signed).astype(f"u{signed.dtype.itemsize}")
        culprit = -bad.max(initial=0).astype(signed.dtype)
        require(culprit == 0, message, culprit)
    else:
        require(ok, message, signed)
    return jnp.where(ok, jnp.where(signed < 0, signed + end, signed), size)
