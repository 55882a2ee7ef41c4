"""How notebooks show a tensor, a module or a graph: a caption over its text, which scrolls."""

import html
import math
from collections.abc import Sequence
from typing import Any

from maxjax._dispatch.handles import described, device_of, shape_of
from maxjax._kit.shapes import is_tensor, show

_SCROLLS = 'style="max-height: 30em; overflow: auto; white-space: pre; margin: 0.3em 0"'


def panel(kind: str, summary: str, text: str) -> str:
    return (
        f"<div><b>{html.escape(kind)}</b> {html.escape(summary)}"
        f"<pre {_SCROLLS}>{html.escape(text)}</pre></div>"
    )


def tensor_summary(tensor: Any) -> str:
    """Reads no values, so a lazy tensor stays lazy."""
    return f"{tensor.dtype.name}{show(tensor.shape)} on {device_of(tensor)}"


def module_panel(module: Any, parameters: Sequence[tuple[str, Any]]) -> str | None:
    """Returns None, which asks for plain text, if `jax.tree.map` has replaced the arrays."""
    if not all(is_tensor(described(parameter)) for _, parameter in parameters):
        return None
    lines = [repr(module), ""] if parameters else [repr(module)]
    width = max((len(name) for name, _ in parameters), default=0)
    lines += [f"{name:{width}}  {tensor_summary(parameter)}" for name, parameter in parameters]
    distinct = {id(parameter): parameter for _, parameter in parameters}  # weights may be tied
    count = sum(math.prod(shape_of(parameter)) for parameter in distinct.values())
    total = f"{count:,}" if isinstance(count, int) else count
    return panel(type(module).__name__, f"with {total} parameters", "\n".join(lines))
