"""Takes a module apart into its distinct parameters and a hashable skeleton, and rebuilds it.

A whole module is one pytree node, so that what is shared within it stays shared: a tied
parameter is one leaf, and gets the sum of its gradients.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from types import MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np

from maxjax._dispatch import mode
from maxjax._dispatch.handles import Handle
from maxjax._dispatch.storage import DTYPES
from maxjax.tensor import Tensor

_PLAIN = frozenset({type(None), bool, int, float, str})
_COLLECTIONS = frozenset({list, tuple, set, frozenset})

_Frozen = tuple[type, Any]  # an attribute's kind, and a hashable content whose form depends on it


class Branch:
    """The base of `Module`: an object that is searched for parameters."""


def members(branch: Branch) -> list[tuple[str, object]]:
    """Returns the attributes in assignment order, then the items if it is a list."""
    state: Any = object.__getstate__(branch)  # unlike vars(), it includes slots
    attributes = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}
    items = enumerate(branch) if isinstance(branch, list) else ()
    return [*attributes.items(), *((str(i), item) for i, item in items)]


def set_attribute(branch: Branch, name: str, value: object) -> None:
    """Writes past properties and `__setattr__`, so that a frozen dataclass can be loaded too."""
    if isinstance(getattr(type(branch), name, None), MemberDescriptorType):
        object.__setattr__(branch, name, value)
    else:
        vars(branch)[name] = value


def assign(branch: Branch, name: str, value: object) -> None:
    if isinstance(branch, list) and name.isdecimal():
        branch[int(name)] = value
    else:
        set_attribute(branch, name, value)


class Place(NamedTuple):
    """Where a parameter or a child is held."""

    path: str
    owner: Branch
    name: str
    value: Tensor | Branch


def places(branch: Branch, prefix: str = "") -> Iterator[Place]:
    """Yields a module's own parameters, then each child followed by all that is in it."""
    found = members(branch)
    for name, value in found:
        if isinstance(value, Tensor):
            yield Place(prefix + name, branch, name, value)
    for name, value in found:
        if isinstance(value, Branch):
            yield Place(prefix + name, branch, name, value)
            yield from places(value, f"{prefix}{name}.")


class _Opaque:
    """An attribute that is kept as it is, and compared by what it holds now."""

    __slots__ = ("key", "value")

    def __init__(self, value: object) -> None:
        self.value, self.key = value, _snapshot(value)

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Opaque) and self.key == other.key

    def __repr__(self) -> str:
        return repr(self.value)


def _snapshot(value: object) -> tuple[object, ...]:
    """Returns something whose `==` is a bool, and which later changes to `value` leave alone."""
    kind = type(value)
    if isinstance(value, Handle | Branch | jax.core.Tracer):
        return kind, id(value)
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return _snapshot(jax.random.key_data(value))
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return kind, value.dtype, value.shape, value.tobytes()
    if hasattr(kind, "__dlpack__"):
        return kind, id(value)
    if isinstance(value, dict):
        return kind, *map(_snapshot, value.items())
    if isinstance(value, list | tuple):
        return kind, *map(_snapshot, value)
    if isinstance(value, functools.partial):
        return kind, _snapshot((value.func, value.args, value.keywords))
    if isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(kind):
        return kind, _snapshot(object.__getstate__(value))
    return kind, value


def _freeze(value: Any, numbers: dict[int, int]) -> _Frozen:
    """Parameters and modules become their numbers."""
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if id(value) in numbers:
        return Branch, numbers[id(value)]
    if kind in _COLLECTIONS or kind is dict:
        items = value.items() if kind is dict else value
        frozen = [_freeze(item, numbers) for item in items]
        return kind, frozenset(frozen) if kind in (set, frozenset) else tuple(frozen)
    if kind is MethodType and id(value.__self__) in numbers:
        return kind, (value.__func__, numbers[id(value.__self__)])
    return _Opaque, _Opaque(value)


def _thaw(frozen: _Frozen, objects: Sequence[object]) -> object:
    kind, content = frozen
    if kind in _PLAIN:
        return content
    if kind is Branch:
        return objects[content]
    if kind is MethodType:
        return MethodType(content[0], objects[content[1]])
    return content.value if kind is _Opaque else kind(_thaw(item, objects) for item in content)


class Skeleton(NamedTuple):
    """All of a module but its parameters. Numbers count the modules first, then the parameters."""

    classes: tuple[type, ...]
    members: tuple[tuple[tuple[str, _Frozen], ...], ...]


def _adopt_tracers(branch: Branch) -> None:
    """Makes parameters of traced arrays, which as static attributes would leak from the trace."""
    for name, value in members(branch):
        if isinstance(value, Branch):
            _adopt_tracers(value)
        elif isinstance(value, jax.core.Tracer) and value.dtype in DTYPES:
            assign(branch, name, Tensor(value))


def take_apart(root: Branch) -> tuple[dict[str, Tensor], Skeleton]:
    """Returns each distinct parameter under its first name, and the rest."""
    if mode.current_trace() is not None:
        _adopt_tracers(root)
    branches, tensors = {id(root): root}, dict[int, tuple[str, Tensor]]()
    for place in places(root):
        if isinstance(place.value, Tensor):
            tensors.setdefault(id(place.value), (place.path, place.value))
        else:
            branches[id(place.value)] = place.value
    numbers = {identity: number for number, identity in enumerate([*branches, *tensors])}
    frozen = tuple(
        tuple([(name, _freeze(value, numbers)) for name, value in members(branch)])
        for branch in branches.values()
    )
    skeleton = Skeleton(tuple(map(type, branches.values())), frozen)
    return dict(tensors.values()), skeleton


def rebuild(skeleton: Skeleton, parameters: Iterable[object]) -> Any:
    """Returns a new module around the parameters, without calling any `__init__`."""
    branches: list[Any] = [
        (list if issubclass(c, list) else object).__new__(c) for c in skeleton.classes
    ]
    objects = [*branches, *parameters]
    for branch, frozen in zip(branches, skeleton.members, strict=True):
        for name, member in frozen:
            value = _thaw(member, objects)
            if isinstance(branch, list) and name.isdecimal():
                branch.append(value)
            else:
                set_attribute(branch, name, value)
    return branches[0]


def register(cls: type) -> None:
    def flatten(branch: Branch) -> tuple[list[Tensor], Skeleton]:
        parameters, skeleton = take_apart(branch)
        return list(parameters.values()), skeleton

    def flatten_with_keys(branch: Branch) -> tuple[list[tuple[object, Tensor]], Skeleton]:
        parameters, skeleton = take_apart(branch)
        return [(jax.tree_util.GetAttrKey(path), x) for path, x in parameters.items()], skeleton

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, rebuild, flatten)
