"""The line and the module that a call is recorded in, which errors and profiles show."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from types import FrameType

import jax

from maxjax._types.defaults import setting

# The path of the module that is being called, and by `id` those of the modules seen around it.
_current: ContextVar[tuple[str, Mapping[int, str]] | None] = ContextVar("module", default=None)
_ORIGIN = re.compile(r"(.*:\d+) in (.+)")


def inside(
    module: object, descendants: Callable[[], Iterable[tuple[str, object]]]
) -> AbstractContextManager[object]:
    """Enters a module. One that no caller holds, such as the outermost, goes by its class."""
    outer, paths = _current.get() or ("", {})
    if id(module) not in paths:
        own = f"{outer}.{type(module).__name__}".removeprefix(".")
        below = {id(member): f"{own}.{path}" for path, member in descendants()}
        paths = {**below, **paths, id(module): own}
    return setting(_current, (paths[id(module)], paths))


def users_frame() -> tuple[FrameType, int]:
    """Returns the nearest frame outside maxjax, and its `stacklevel` for the caller's warning."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "maxjax":
        frame, level = frame.f_back, level + 1
    return frame, level


def callers_line() -> str:
    """Returns the user's file and line, and the module that is being called there, if any."""
    (frame, _), current = users_frame(), _current.get()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" + (f" in {current[0]}" if current else "")


def moved(origin: str, old: str, new: str) -> str:
    """Returns the origin of a call that was recorded under one prefix, and runs under another."""
    if not (old and (parts := _ORIGIN.fullmatch(origin))):
        return origin
    return f"{parts[1]} in " + f"{parts[2]}.".replace(f".{old}", f".{new}", 1).removesuffix(".")


def named_scope(origin: str) -> AbstractContextManager[object]:
    parts = _ORIGIN.fullmatch(origin)
    return jax.named_scope(parts[2]) if parts else nullcontext()
