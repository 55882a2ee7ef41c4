"""How a module's inputs and results are nested, as JSON."""

import collections
import itertools
import math
from typing import Any

import jax

from maxjax._ir.decoding import DEEPEST, typed
from maxjax._ir.encoding import Json
from maxjax.errors import CompileError

_MAPPINGS = {dict: "dict", collections.defaultdict: "dict", collections.OrderedDict: "ordered"}


def encode_form(form: object) -> Json:
    """A class that only its own source could rebuild becomes the list of its tensors."""
    numbers = itertools.count()

    def encoded(node: Any) -> Json:  # JAX gives a tree's structure no type
        if node.node_data() is None:
            return next(numbers)
        (kind, keys), children = node.node_data(), map(encoded, node.children())
        keys = keys[1] if kind is collections.defaultdict else keys
        if kind is type(None):
            return None
        if kind in (list, tuple):
            return list(children) if kind is list else {"tuple": list(children)}
        if issubclass(kind, tuple) and len(getattr(kind, "_fields", ())) == len(node.children()):
            return {"named": [kind.__name__, getattr(kind, "_fields", ()), list(children)]}
        if kind in _MAPPINGS:
            for key in (key for key in keys if not _is_json(key)):
                raise CompileError(
                    f"the model cannot be saved: its inputs or results have the key {key!r}.\n"
                    "Use strings or numbers for the keys of a dict."
                )
            return {_MAPPINGS[kind]: list(map(list, zip(keys, children, strict=True)))}
        return list(itertools.islice(numbers, node.num_leaves))

    return encoded(form)


def _is_json(key: object) -> bool:
    return type(key) in (str, int, bool, type(None)) or (type(key) is float and math.isfinite(key))


def decode_form(data: Json, count: int) -> object:
    def decoded(node: Json, depth: int = 0) -> object:
        if depth > DEEPEST:
            raise CompileError(f"it is nested more than {DEEPEST} deep")
        match node:
            case list():
                return [decoded(item, depth + 1) for item in node]
            case {"tuple": list(items)}:
                return tuple(decoded(item, depth + 1) for item in items)
            case {"named": [str(name), list(fields), list(items)]}:
                kind = collections.namedtuple(name, fields)  # type: ignore[misc]
                return kind(*(decoded(item, depth + 1) for item in items))
            case {"dict": list(pairs)} | {"ordered": list(pairs)}:
                mapping = dict if "dict" in node else collections.OrderedDict
                return mapping((key, decoded(item, depth + 1)) for key, item in pairs)
        return node if node is None else typed(int, node)

    leaves, form = jax.tree.flatten(decoded(data))
    if leaves != list(range(count)):
        raise CompileError(f"its nesting does not hold {count} tensors in order")
    return form
