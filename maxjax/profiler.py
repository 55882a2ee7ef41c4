"""Named spans of Python's time, which show in a trace of `jax.profiler`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

from jax.profiler import TraceAnnotation

from maxjax.errors import UsageError

__all__ = ["Tracer", "traced"]


class Tracer:
    """A stack of spans. A `message` opens the first, and leaving a `with` block closes all.

    Args:
        color: Changes nothing.

    Example:
        >>> from maxjax.profiler import Tracer
        >>> with Tracer("load") as tracer:
        ...     tracer.next("run")
    """

    def __init__(self, message: str | None = None, color: str = "modular_purple") -> None:
        self._spans: list[TraceAnnotation] = []
        if message is not None:
            self.push(message)

    def push(self, message: str | None = None, color: str = "modular_purple") -> None:
        """Opens a span within the present one."""
        self._spans.append(TraceAnnotation(message or ""))
        self._spans[-1].__enter__()

    def pop(self) -> None:
        """Closes the innermost span."""
        if not self._spans:
            raise UsageError("the tracer has no open span.")
        self._spans.pop().__exit__(None, None, None)

    def next(self, message: str, color: str = "modular_purple") -> None:
        """Closes the innermost span, and opens another."""
        self.pop()
        self.push(message)

    def mark(self) -> None:
        """Notes this instant, as an empty span named `mark`."""
        self.push("mark")
        self.pop()

    def cleanup(self) -> None:
        """Closes every span."""
        while self._spans:
            self.pop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cleanup()


def traced(
    func: Callable[..., Any] | None = None,
    *,
    message: str | None = None,
    color: str = "modular_purple",
) -> Callable[..., Any]:
    """Makes each call of a function a span, named by `message` or after the function."""
    if func is None:
        return functools.partial(traced, message=message)
    name = message or getattr(func, "__name__", type(func).__name__)

    def calling(*args: object, **kwargs: object) -> object:
        with TraceAnnotation(name):
            return func(*args, **kwargs)

    async def awaiting(*args: object, **kwargs: object) -> object:
        with TraceAnnotation(name):
            return await func(*args, **kwargs)

    return functools.wraps(func)(awaiting if inspect.iscoroutinefunction(func) else calling)
