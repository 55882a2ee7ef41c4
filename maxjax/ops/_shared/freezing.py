"""Copies a Python function together with the values that it reads, as they are now.

A model traces `F.from_jax`'s function again for each size, long after the call was recorded. By
then a loop variable has moved on, or a module has other weights. The copy still has the old ones.
"""

import argparse
import contextlib
import copy
import dis
import enum
import functools
import inspect
import itertools
import os
import sysconfig
import types
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

import jax
import numpy as np

from maxjax._dispatch import host
from maxjax._dispatch.handles import Handle, is_mutable, storage_of, view
from maxjax._dispatch.storage import Storage

_T = TypeVar("_T")
_Namespace = Mapping[str, object]

_LIBRARIES = tuple(sysconfig.get_path(part) + os.sep for part in ("stdlib", "purelib", "platlib"))
_OURS = f"{Path(__file__).parents[2]}{os.sep}"
_PLAIN_RECORDS = (types.SimpleNamespace, argparse.Namespace)
_CALLED_WITHOUT_A_NAME = frozenset({"__call__", "__getitem__", "__wrapped__", "forward"})


@dataclass(frozen=True)
class Frozen:
    """A copy of a value. Two are equal if they were made of equal contents.

    A class or a Python module cannot be copied. Its attributes are only watched for changes.
    """

    original: object = field(compare=False)
    twin: object = field(compare=False)
    contents: Hashable
    watched: tuple[tuple[str, Hashable], ...]
    namespaces: tuple[_Namespace, ...] = field(compare=False)
    names: frozenset[str] = field(compare=False)

    def value(self) -> object:
        """Returns the original for as long as it is unchanged, since a callback may write to it."""
        return self.original if freeze(self.original).contents == self.contents else self.twin

    def changed_names(self) -> list[str]:
        """Returns the watched attributes that no longer have their values."""
        differences = set(self.watched) ^ set(_watch(self.namespaces, self.names))
        return sorted({name for name, _ in differences})


def freeze(value: object) -> Frozen:
    copier = _Copier()
    twin = copier.copy(value)
    namespaces, names = tuple(copier.namespaces.values()), frozenset(copier.names)
    contents, watched = tuple(copier.contents), _watch(namespaces, names)
    return Frozen(value, twin, contents, watched, namespaces, names)


def _watch(
    namespaces: Iterable[_Namespace], names: Iterable[str]
) -> tuple[tuple[str, Hashable], ...]:
    """Returns the contents of the attributes that the code names, and of those that they name."""
    copier, found = _Copier(), {}
    copier.namespaces.update((id(namespace), namespace) for namespace in namespaces)
    copier.names.update(names)
    while unseen := [
        (identity, name)
        for identity, namespace in copier.namespaces.items()
        for name in sorted(copier.names & namespace.keys())
        if (identity, name) not in found
    ]:
        for identity, name in unseen:
            copier.contents = []
            copier.copy(copier.namespaces[identity][name])
            found[identity, name] = name, tuple(copier.contents)
    return tuple(found.values())


@dataclass(frozen=True)
class _Identity:
    """Stands for an object that cannot be hashed, and holds it so that no other gets its id."""

    number: int
    value: object = field(compare=False)


def as_key(value: object) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return _Identity(id(value), value)
    return type(value), value  # so that 1, 1.0 and True differ


class _Copier:
    """Walks all that a value can reach.

    Attributes:
        contents: What it has met, in order.
        namespaces: Those of the user's classes and Python modules that it has met, by identity.
        names: The attributes that the user's functions among them may read.
    """

    def __init__(self) -> None:
        self.contents: list[object] = []
        self.namespaces: dict[int, _Namespace] = {}
        self.names = set(_CALLED_WITHOUT_A_NAME)
        self._logs: set[str] = set()
        self._seen: dict[int, tuple[int, object, object]] = {}  # its number, itself and its copy

    def copy(self, x: _T) -> _T:
        if id(x) in self._seen:
            number, _, twin = self._seen[id(x)]
            self.contents.append(number)
            return cast(_T, twin)
        self.contents.append(type(x))
        return cast(_T, self._copy(x))

    def _named(self, name: str, x: object) -> object:
        """Copies a variable, unless it is a list that the code appends to, as a callback may."""
        if name in self._logs and isinstance(x, list):
            self.contents.append(as_key(x))
            return x
        return self.copy(x)

    def _begin(self, x: object, twin: _T) -> _T:
        """Notes a copy before its parts are filled in, since they may refer back to it."""
        self._seen[id(x)] = len(self._seen), x, twin
        return twin

    def _copy(self, x: object) -> object:
        match x:
            case float() | complex() | np.generic():
                self.contents.append(repr(x))  # NaN is unequal to itself, and -0.0 equal to 0.0
            case None | int() | str() | bytes() | enum.Enum() | jax.Array():
                self.contents.append(as_key(x))
            case type() | types.ModuleType():
                self._note_namespaces(x)
            case Handle() if is_mutable(x):
                held = storage_of(x).snapshot()
                self.contents.append(_Identity(id(held), held))
                return self._begin(x, view(type(x), Storage(held, trace=storage_of(x).trace)))
            case np.ndarray() if not x.dtype.hasobject:
                self.contents += x.dtype, x.shape, x.tobytes()
                return self._begin(x, x.copy())
            case types.FunctionType():
                return self._function(x)
            case types.MethodType():
                return types.MethodType(self.copy(x.__func__), self.copy(x.__self__))
            case property():
                self.copy(x.fget)
            case functools.partial() if type(x) is functools.partial:
                return type(x)(self.copy(x.func), *self.copy(x.args), **self.copy(x.keywords))
            case _:
                return self._object(x)
        return x

    def _note_namespaces(self, owner: type | types.ModuleType) -> None:
        self.contents.append(_Identity(id(owner), owner))
        for each in filter(_is_users, owner.__mro__ if isinstance(owner, type) else [owner]):
            self.namespaces.setdefault(id(each), vars(each))

    def _function(self, x: types.FunctionType) -> types.FunctionType:
        is_users = not x.__code__.co_filename.startswith(_LIBRARIES) and _is_users(x)
        if not (is_users or x.__closure__):
            self.contents.append(x)
            return x
        self.contents += x.__code__, x.__module__
        names = _names_in(x.__code__) if is_users else _Names([], [], [])
        self.names.update(names.attributes)
        self._logs.update(names.logs)
        # Python finds built-ins and relative imports through the names with underscores.
        own = {name: value for name, value in x.__globals__.items() if name.startswith("__")}
        cells = tuple(types.CellType() for _ in x.__closure__ or ())
        twin = types.FunctionType(x.__code__, own if is_users else x.__globals__, None, None, cells)
        vars(self._begin(x, twin)).update(vars(x))
        own.update(
            (n, self._named(n, x.__globals__[n])) for n in names.globals if n in x.__globals__
        )
        for name, cell, old in zip(x.__code__.co_freevars, cells, x.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # its variable has no value yet
                cell.cell_contents = self._named(name, old.cell_contents)
        twin.__defaults__, twin.__kwdefaults__ = self.copy((x.__defaults__, x.__kwdefaults__))
        return twin

    def _object(self, x: object) -> object:
        kind: type = type(x)
        if host.is_torch(x):
            self.copy(host.as_numpy(x))
            return self._begin(x, host.plain_torch(x).clone())
        if isinstance(x, tuple | set | frozenset):
            self.contents.append(len(x))
            items = list(map(self.copy, x))
            if kind in (tuple, set, frozenset) or hasattr(kind, "_make"):
                return getattr(kind, "_make", kind)(items)
            return x
        if isinstance(x, (list, dict, *_PLAIN_RECORDS)) or _holds_users_state(kind):
            return self._mutable(x)
        leaves, form = jax.tree.flatten(x, lambda part: part is not x)
        if not (leaves and leaves[0] is x):  # another library's layer, or its parameter
            self.contents.append(as_key(form))
            return self._begin(x, jax.tree.unflatten(form, list(map(self.copy, leaves))))
        self.contents.append(as_key(x))
        if "__wrapped__" in (attributes := getattr(x, "__dict__", {})):  # as by `jax.jit`
            self.namespaces.setdefault(id(x), {"__wrapped__": attributes["__wrapped__"]})
        return x

    def _mutable(self, x: object) -> object:
        self._note_namespaces(type(x))
        is_container = isinstance(x, list | dict)
        try:
            twin = self._begin(x, copy.copy(x) if is_container else _blank(x))
        except TypeError:  # part of it is written in C
            self.contents.append(as_key(x))
            return x
        items = x.items() if isinstance(x, dict) else enumerate(x) if isinstance(x, list) else ()
        for key, item in list(items):
            self.contents.append(as_key(key))
            cast(dict[object, object], twin)[key] = self.copy(item)
        self.contents.append(None)  # the end of the items
        in_dict, in_slots = _attributes(x)
        for name, value in in_dict.items():
            self.contents.append(name)
            vars(twin)[name] = self._named(name, value)
        for name, value in in_slots.items():
            self.contents.append(name)
            object.__setattr__(twin, name, self.copy(value))
        return twin


def _attributes(x: object) -> tuple[_Namespace, _Namespace]:
    """Returns those in an object's dict, and those in its slots."""
    state = cast(_Namespace | tuple[_Namespace, _Namespace], object.__getstate__(x))
    in_dict, in_slots = state if isinstance(state, tuple) else (state, {})
    return in_dict or {}, in_slots


def _blank(x: object) -> object:
    return type(x)() if type(x) in _PLAIN_RECORDS else object.__new__(type(x))


def _holds_users_state(kind: type) -> bool:
    """Whether to copy an object's attributes. A library's may be a lock, a file or a sentinel."""
    return _is_users(kind) or kind.__module__.startswith(("maxjax.nn.", "maxjax.ops."))


def is_users_file(file: str) -> bool:
    return not file.startswith((*_LIBRARIES, _OURS, "<frozen "))


def _is_users(x: type | types.ModuleType | types.FunctionType) -> bool:
    module = inspect.getmodule(x)
    name, file = getattr(module, "__name__", "__main__"), getattr(module, "__file__", None)
    if name == "__main__":
        return True
    return file is not None and not file.startswith(_LIBRARIES) and name.split(".")[0] != "maxjax"


class _Names(NamedTuple):
    """What some code names: globals, attributes, and the variables that it appends to."""

    globals: list[str]
    attributes: list[str]
    logs: list[str]


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> _Names:
    steps = list(dis.get_instructions(code))
    names = _Names(
        [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")],
        list(code.co_names),
        [str(a.argval) for a, b in itertools.pairwise(steps) if b.argval == "append"],
    )
    for inner in (x for x in code.co_consts if isinstance(x, types.CodeType)):
        for own, more in zip(names, _names_in(inner), strict=True):
            own += more
    return names
