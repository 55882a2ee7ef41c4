"""Writes out an object that follows Rich's `__rich_repr__` protocol."""

import textwrap
from typing import Any

_WIDTH = 80
_INDENT = "    "


def describe(value: Any, width: int = _WIDTH, taken: int = 0) -> str:
    """Returns a call on one line if it fits after `taken` columns, else an argument to a line."""
    if isinstance(value, type) or not hasattr(value, "__rich_repr__"):
        return repr(value)
    arguments = []
    for entry in value.__rich_repr__():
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
