"""The errors that maxjax raises. Each is also the built-in class that MAX raises."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import jax

__all__ = [
    "ArgumentError",
    "CompileError",
    "DTypeError",
    "DeviceError",
    "LostValueError",
    "MaxjaxError",
    "MissingWeightError",
    "NoGraphError",
    "OutOfRangeError",
    "ShapeError",
    "UnsupportedError",
    "UsageError",
]


class MaxjaxError(Exception):
    """The base of every error that maxjax raises."""

    _op: str | None = None
    _operands: tuple[str, ...] = ()

    def __str__(self) -> str:
        first, *advice = Exception.__str__(self).split("\n")
        heading = f"{self._op}: {first}" if self._op else first
        return "\n".join([heading, *self._operands, *advice])


class ArgumentError(MaxjaxError, ValueError):
    """An argument has a value that the call cannot take."""


class ShapeError(ArgumentError):
    """A shape or size does not fit."""


class DTypeError(ArgumentError, TypeError):
    """A dtype does not fit."""


class OutOfRangeError(ArgumentError, IndexError):
    """An axis or an index is out of range."""


class DeviceError(ArgumentError):
    """A device is absent or repeated, or operands are on different devices."""


class MissingWeightError(ArgumentError, KeyError):
    """A weight was not supplied."""


class NoGraphError(ArgumentError, LookupError):
    """The call needs a current `Graph`, and there is none."""


class UsageError(ArgumentError, TypeError):
    """An argument is the wrong kind of object, or the call has no meaning where it is made."""


class UnsupportedError(UsageError, NotImplementedError):
    """The call asks for something that maxjax does not do."""


class OutsideStoreError(UsageError):
    """A store's destination comes from outside the graph or the JAX transform that makes it."""


class CompileError(MaxjaxError, RuntimeError):
    """A graph cannot be compiled or saved, or a size is asked for before it is known."""


class LostValueError(MaxjaxError, jax.errors.JaxRuntimeError):
    """A tensor has no values: the call that was to give them failed, or a store took them."""


_E = TypeVar("_E", bound=MaxjaxError)


def blame(error: _E, op: str, operands: Iterable[str] = (), *, overrule: bool = False) -> _E:
    """Tells an error its op, and that op's operands. The innermost op is kept unless overruled."""
    error._op = op if overrule or not error._op else error._op
    if error.args and isinstance(error.args[0], str):  # a shared check may have named it already
        error.args = error.args[0].removeprefix(f"{error._op}: "), *error.args[1:]
    error._operands = error._operands or tuple(operands)
    return error


def reword(error: MaxjaxError, change: Callable[[str], str]) -> None:
    error.args, error._operands = (tuple(map(change, x)) for x in (error.args, error._operands))


def at_the_call(error: _E) -> _E:
    """Drops the frames below the call, and JAX's note about having hidden its own."""
    vars(error).pop("__notes__", None)
    return error.with_traceback(None)
