"""Where a call is being made: eagerly, under a recorder, or under a JAX transform."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import jax
from jax.extend.core import get_opaque_trace_state

if TYPE_CHECKING:
    from maxjax._dispatch.recorder import Recorder


# A token for the user's innermost JAX transform, or None outside any.
Trace: TypeAlias = object


class Mode(NamedTuple):
    """While there is a mode, every call gives Tensors.

    It does not reach into a JAX transform that starts within it: JAX would cache that trace,
    and use it again outside.
    """

    trace: Trace = None
    recorder: Recorder | None = None
    x64: bool = True  # 64-bit types are real, whatever the user's JAX setting
    in_graph: bool = False


_TENSORS = Mode()
current: ContextVar[Mode | None] = ContextVar("mode", default=None)

with jax.core.eval_context():  # the import itself may happen under a transform
    _is_no_trace = get_opaque_trace_state().__eq__


def current_trace() -> Trace:
    state = get_opaque_trace_state()
    return None if _is_no_trace(state) else state


def no_mesh() -> bool:
    return jax.sharding.get_abstract_mesh().empty


def off_mesh() -> AbstractContextManager[object]:
    """Leaves the user's `jax.set_mesh`, under which JAX refuses a program for one device."""
    return nullcontext() if no_mesh() else jax.set_mesh(None)


def active() -> Mode | None:
    mode = current.get()
    return mode if mode is not None and mode.trace == current_trace() else None


def tensors() -> Mode:
    """Returns the mode in which calls run at once and give Tensors."""
    trace = current_trace()
    return _TENSORS if trace is None else Mode(trace)


def current_recorder() -> Recorder | None:
    mode = active()
    return None if mode is None else mode.recorder


def in_graph_context() -> bool:
    """Returns whether a `Graph` is current, or this is inside `lazy()` or a `functional` body.

    Example:
        >>> with F.lazy():
        ...     F.in_graph_context()
        True
    """
    mode = active()
    return mode is not None and mode.in_graph


def giving_tensors(function: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
    """Calls a function whose ops give Tensors, even from JAX arrays."""
    mode, trace = current.get(), current_trace()
    if mode is not None and mode.trace == trace:
        return function(*args, **kwargs)
    try:  # set within it, so that no interrupt leaves the mode on
        current.set(_TENSORS if trace is None else Mode(trace))
        return function(*args, **kwargs)
    finally:
        current.set(mode)
