"""Writes out an object that follows Rich's `__rich_repr__` protocol."""

import inspect
import textwrap
from collections.abc import Iterable
from typing import Any

from maxjax._dispatch.handles import described
from maxjax._kit.shapes import is_tensor

_WIDTH = 80
_INDENT = "    "


def _entries(value: Any) -> Iterable[Any]:
    """A layer cannot tell its sizes once `jax.tree.map` has put other things in its leaves."""
    own = list(getattr(value, "local_parameters", ()))
    if all(is_tensor(described(parameter)) for _, parameter in own):
        return value.__rich_repr__()
    return [*own, *value.children]


def describe(value: Any, width: int = _WIDTH, taken: int = 0) -> str:
    """Returns a call on one line if it fits after `taken` columns, else an argument to a line."""
    if inspect.isfunction(value):
        return value.__name__
    if isinstance(value, type) or not hasattr(value, "__rich_repr__"):
        return repr(value)
    arguments = []
    for entry in _entries(value):
        name, shown, *default = entry if isinstance(entry, tuple) else (None, entry)
        if default and not hasattr(shown, "dtype") and shown == default[0]:
            continue
        label = f"{name}=" if name else ""
        arguments.append(label + describe(shown, width - len(_INDENT), len(label)))
    name = type(value).__name__
    line = f"{name}({', '.join(arguments)})"
    if not arguments or (taken + len(line) <= width and "\n" not in line):
        return line
    body = textwrap.indent(",\n".join(arguments), _INDENT)
    return f"{name}(\n{body}\n)"
