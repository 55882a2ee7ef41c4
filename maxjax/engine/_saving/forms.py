"""How a module's inputs and results are nested, as JSON."""

import collections
import itertools
from collections.abc import Mapping

import jax

from maxjax._ir.decoding import DEEPEST, typed
from maxjax._ir.encoding import Json
from maxjax.errors import CompileError


def encode_form(form: object) -> Json:
    """A class that only its own source could rebuild becomes the list of its tensors."""

    def encoded(node: object) -> Json:
        if node is None or isinstance(node, int):
            return node
        if isinstance(node, tuple) and hasattr(node, "_fields"):
            return {"named": [type(node).__name__, node._fields, list(map(encoded, node))]}
        if isinstance(node, tuple):
            return {"tuple": list(map(encoded, node))}
        if isinstance(node, Mapping) and all(type(key) in (str, int) for key in node):
            kind = "ordered" if isinstance(node, collections.OrderedDict) else "dict"
            return {kind: [[key, encoded(item)] for key, item in node.items()]}
        return list(map(encoded, node if isinstance(node, list) else jax.tree.leaves(node)))

    return encoded(jax.tree.unflatten(form, itertools.islice(itertools.count(), form.num_leaves)))  # type: ignore[attr-defined]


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
