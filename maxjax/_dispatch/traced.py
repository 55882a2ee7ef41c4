"""A branch or a loop body that is written for JAX arrays, and so may hold any JAX code.

JAX traces it, where `scope.py` records one for Tensors. What its ops do besides computing (stores,
checks and draws) becomes further arguments and results.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from maxjax._dispatch import mode
from maxjax._dispatch.storage import Storage
from maxjax._kit.checks import Check, Report, absorb
from maxjax._kit.dtypes import allowed_dtype
from maxjax._kit.packed import Stored, unpack
from maxjax._types.defaults import setting
from maxjax.errors import DTypeError, OutsideStoreError


@dataclass
class Effects:
    """What the ops of a function have done while it was traced.

    Attributes:
        is_eager: No transform of the user's is around it, so checks raise and draws need no key.
        random_state: Holds the state of those draws once there is one. Nested functions share it.
        stored: The tensors from outside that it stores into.
    """

    is_eager: bool
    random_state: list[Storage]
    stored: dict[Storage, None] = field(default_factory=dict)
    trace: mode.Trace = None
    reports: list[Report] = field(default_factory=list)

    def store(self, storage: Storage, value: Stored) -> None:
        if storage.trace != self.trace:
            self.stored[storage] = None  # it is traced again, with this as an argument
            return
        for report in self.reports:  # nothing is written once a check has failed
            value = jnp.where(report.status[0] == 0, unpack(value), unpack(storage.value))
        storage.value = value


_effects: ContextVar[Effects | None] = ContextVar("effects", default=None)


def current_effects() -> Effects | None:
    effects = _effects.get()
    return effects if effects is not None and effects.trace == mode.current_trace() else None


def store(storage: Storage, value: Stored) -> None:
    """Gives a tensor a new value under a trace. The user's transform sees to any donation."""
    if effects := current_effects():
        effects.store(storage, value)
    elif storage.trace == mode.current_trace():
        storage.value = value
    else:
        raise OutsideStoreError(
            "the destination comes from outside this JAX transform, so the store would be "
            "lost.\nPass the tensor in as an argument, and return it."
        )


def heed(report: Report | None) -> None:
    """Raises for a failed check now, or when the function that is being traced has run."""
    if report is not None:
        if (effects := current_effects()) and effects.is_eager:
            effects.reports.append(report)
        report.raise_if_failed()


@dataclass(frozen=True)
class Traced:
    """A traced function. Two compare equal if they compute the same, so they compile once.

    Attributes:
        positions: Where its constants and its arguments are among the operands of the call.
        checks: Those behind each status, which come last among its results.
    """

    jaxpr: core.Jaxpr = field(compare=False)
    structure: Hashable = field(hash=False)
    positions: tuple[int, ...]
    checks: tuple[tuple[Check, ...], ...]

    def run(self, operands: Sequence[Stored]) -> list[Stored]:
        values = [unpack(operands[position]) for position in self.positions]
        split = len(self.jaxpr.constvars)
        results = jax.core.eval_jaxpr(self.jaxpr, values[:split], *values[split:])
        for checks in self.checks:
            absorb(Report(results.pop(), checks))
        return results


def trace_all(
    functions: Sequence[Callable[..., list[Array]]], carried: Sequence[Array]
) -> tuple[list[Storage], list[Array], list[Traced]]:
    """Returns the tensors that the functions store into, the arrays they read, and their traces.

    Each trace runs on those tensors' values, those arrays and `carried`, in that order. It gives
    the tensors' new values, and then the function's results.
    """
    outer = current_effects()
    is_eager = outer.is_eager if outer else mode.current_trace() is None
    effects = Effects(is_eager, outer.random_state if outer else [])
    stored = None
    while stored != list(effects.stored):
        stored = list(effects.stored)
        traces = [_trace(function, effects, stored, carried) for function in functions]
    captured = list({id(x): x for closed, _ in traces for x in closed.consts}.values())
    places = {id(x): position for position, x in enumerate(captured, len(stored))}
    arguments = *range(len(stored)), *range(-len(carried), 0)
    return (
        stored,
        captured,
        [
            Traced(
                closed.jaxpr,
                _structure(closed.jaxpr),
                (*(places[id(x)] for x in closed.consts), *arguments),
                checks,
            )
            for closed, checks in traces
        ],
    )


def _trace(
    function: Callable[..., list[Array]],
    effects: Effects,
    stored: list[Storage],
    carried: Sequence[Array],
) -> tuple[core.ClosedJaxpr, tuple[tuple[Check, ...], ...]]:
    def closed(states: list[Array], carried: Sequence[Array]) -> list[Array]:
        effects.trace, effects.reports = mode.current_trace(), []
        with setting(_effects, effects), contextlib.ExitStack() as stack:
            for storage, state in zip(stored, states, strict=True):
                stack.enter_context(_standing_in(storage, state))
            results = function(*carried)
            statuses = [report.status for report in reversed(effects.reports)]
            return [*(unpack(storage.value) for storage in stored), *results, *statuses]

    states = [unpack(storage.read()) for storage in stored]
    for dtype in {x.dtype for x in states if x.dtype != allowed_dtype(x.dtype)}:
        raise DTypeError(
            f"a function of JAX arrays cannot store into {dtype} while 64-bit types are off.\n"
            "Make the predicate, or the initial values, Tensors."
        )
    return jax.make_jaxpr(closed)(states, carried), tuple(x.checks for x in effects.reports)


@contextlib.contextmanager
def _standing_in(storage: Storage, tracer: Array) -> Iterator[None]:
    with storage.lock:
        before = storage.value, storage.trace
        try:
            storage.value, storage.trace = tracer, mode.current_trace()
            yield
        finally:
            storage.value, storage.trace = before


def _structure(jaxpr: core.Jaxpr) -> Hashable:
    variables = [*jaxpr.constvars, *jaxpr.invars, *(x for eqn in jaxpr.eqns for x in eqn.outvars)]
    numbers = {variable: number for number, variable in enumerate(variables)}

    def atom(x: core.Var | core.Literal) -> Hashable:
        is_literal = isinstance(x, core.Literal)
        return x.aval, np.asarray(x.val).tobytes() if is_literal else numbers[x]  # type: ignore

    steps = [(eqn.primitive, *eqn.params.items(), *map(atom, eqn.invars)) for eqn in jaxpr.eqns]
    return *steps, *map(atom, jaxpr.outvars)
