"""What training notes on a module: its mode, and which of its tensors are not to be trained.

A mark is an attribute that exists only while it is set. So old pickles need none, and a module
gets its pytree structure back when a mark is taken off.
"""

import fnmatch
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from maxjax.errors import ArgumentError, UsageError
from maxjax.nn import _tree
from maxjax.nn._quantizable import given_out
from maxjax.tensor import Tensor

EVALUATING, FROZEN, BUFFERS = ALL = "_is_evaluating", "_frozen_names", "_buffer_names"

# A glob pattern for dotted names, several of them, or a test of a name.
Where: TypeAlias = str | Iterable[str] | Callable[[str], bool]


def _write(branch: _tree.Branch, mark: str, value: object) -> None:
    if value:
        vars(branch)[mark] = value
    else:
        vars(branch).pop(mark, None)


def set_mode(branch: _tree.Branch, training: bool) -> None:
    _write(branch, EVALUATING, not training)
    if getattr(branch, "training", None) is (not training):  # a subclass keeps a flag of its own
        _tree.set_attribute(branch, "training", training)


def has(branch: _tree.Branch, name: str, mark: str) -> bool:
    return name in vars(branch).get(mark, ())


def put(branch: _tree.Branch, name: str, mark: str, is_set: bool = True) -> None:
    names = vars(branch).get(mark, frozenset())
    _write(branch, mark, names | {name} if is_set else names - {name})


def tensors(root: _tree.Branch, *, buffers: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Yields the parameters, or else the buffers."""
    for path, owner, name, value in _tree.places(root):
        if isinstance(value, Tensor) and has(owner, name, BUFFERS) == buffers:
            yield path, given_out(owner, name, value)


def marked(root: _tree.Branch, *marks: str) -> set[int]:
    """Returns the ids of the tensors that have one of the marks under any of their names."""
    places = _tree.places(root)
    return {id(p.value) for p in places if any(has(p.owner, p.name, mark) for mark in marks)}


def select(root: _tree.Branch, where: Where) -> set[int]:
    """Returns the ids of the parameters that match under any of their names."""
    named = dict(tensors(root))
    if callable(where):
        return {id(x) for name, x in named.items() if where(name)}
    chosen: set[int] = set()
    for pattern in where if isinstance(where, Iterable) and not isinstance(where, str) else [where]:
        if not isinstance(pattern, str):
            raise UsageError(f"where must be patterns or a function of a name, got {pattern!r}.")
        names = [name for name in named if fnmatch.fnmatchcase(name, pattern)]
        if named and not names:
            raise ArgumentError(
                f"no parameter matches {pattern!r}.\nA pattern covers a whole name, such as "
                f"{next(iter(named))!r}, and * stands for any text."
            )
        chosen.update(id(named[name]) for name in names)
    return chosen


def set_frozen(root: _tree.Branch, where: Where, is_frozen: bool) -> None:
    chosen = select(root, where)
    for place in list(_tree.places(root)):
        if id(place.value) in chosen:
            put(place.owner, place.name, FROZEN, is_frozen)
