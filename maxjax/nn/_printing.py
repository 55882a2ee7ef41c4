"""How a module is shown: as text that follows Rich's `__rich_repr__`, and in notebooks."""

import inspect
import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from maxjax._dispatch.handles import Handle, described, shape_of
from maxjax._kit.shapes import is_tensor
from maxjax._tensor.display import panel, tensor_summary

_WIDTH = 80
_INDENT = "    "


def _hold_arrays(parameters: Iterable[tuple[str, Handle]]) -> bool:
    """False once `jax.tree.map` has put other things in the leaves, so that they have no sizes."""
    return all(is_tensor(described(parameter)) for _, parameter in parameters)


def describe(value: Any, width: int = _WIDTH, taken: int = 0) -> str:
    """Returns a call on one line if it fits after `taken` columns, else an argument to a line."""
    if inspect.isfunction(value):
        return value.__name__
    if isinstance(value, type) or not hasattr(value, "__rich_repr__"):
        return repr(value)
    arguments = []
    own = list(getattr(value, "local_parameters", ()))
    for entry in value.__rich_repr__() if _hold_arrays(own) else [*own, *value.children]:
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


def module_panel(module: object, parameters: Sequence[tuple[str, Handle]]) -> str | None:
    """Returns None, which asks for plain text, unless the parameters hold arrays."""
    if not _hold_arrays(parameters):
        return None
    lines = [repr(module), ""] if parameters else [repr(module)]
    width = max((len(name) for name, _ in parameters), default=0)
    lines += [f"{name:{width}}  {tensor_summary(parameter)}" for name, parameter in parameters]
    distinct = {id(parameter): parameter for _, parameter in parameters}  # weights may be tied
    count = sum(math.prod(shape_of(parameter)) for parameter in distinct.values())
    total = f"{count:,}" if isinstance(count, int) else count
    return panel(type(module).__name__, f"with {total} parameters", "\n".join(lines))
