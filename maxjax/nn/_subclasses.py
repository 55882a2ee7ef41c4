"""Minds what subclasses of `Module` do: build parameters, reuse names, or hide modules."""

import contextlib
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator

from maxjax._dispatch import mode
from maxjax.nn import _tree

# MAX's `Module` has none of these, so a subclass may mean something else by them.
_FREE_NAMES = ("eval", "freeze", "register_buffer", "state_dict", "train", "training", "unfreeze")

_warned = weakref.WeakKeyDictionary[type, set[str]]()


class _NoDefault:
    """A member that only instances show, or a dataclass would take it for its field's default."""

    def __init__(self, member: property) -> None:
        self.member = member

    def __get__(self, instance: object, owner: type) -> object:
        if instance is None:
            raise AttributeError("this field has no default")
        return self.member.__get__(instance, owner)


def yield_free_names(cls: type, base: type) -> None:
    """Lets a subclass's fields, and the mixins that follow `base`, have the free names."""
    fields: dict[str, object] = {}
    with contextlib.suppress(NameError):  # from Python 3.14, reading annotations evaluates them
        fields = inspect.get_annotations(cls)
    for name in _FREE_NAMES:
        first, *later = (c for c in cls.__mro__ if name in vars(c))
        if first is base and later:
            setattr(cls, name, vars(later[0])[name])
        elif first is base and name in fields:
            setattr(cls, name, _NoDefault(vars(base)[name]))


def build_with_tensors(cls: type) -> None:
    """Has the ops in a constructor give Tensors under `jax.jit` and the like, as they do outside.

    They would give JAX arrays there, which are no parameters.
    """

    def wrapped(constructor: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(constructor)
        def build(*args: object, **kwargs: object) -> None:
            if mode.current_trace() is None:
                return constructor(*args, **kwargs)
            return mode.giving_tensors(constructor, *args, **kwargs)

        return build

    for name in vars(cls).keys() & {"__init__", "__post_init__"}:
        setattr(cls, name, wrapped(vars(cls)[name]))


def _modules_in(value: object, depth: int = 3) -> Iterator[_tree.Branch]:
    if isinstance(value, _tree.Branch):
        yield value
    elif depth and isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _modules_in(item, depth - 1)


def warn_if_hidden(owner: _tree.Branch, name: str, value: object) -> None:
    """Warns, once for each class and name, of a container of modules that are not children."""
    if isinstance(value, _tree.Branch) or not (held := set(map(id, _modules_in(value)))):
        return
    warned = _warned.setdefault(type(owner), set())
    if name in warned or held <= {id(owner), *(id(p.value) for p in _tree.places(owner))}:
        return
    warned.add(name)
    warnings.warn(
        f"{type(owner).__name__}.{name} is a plain {type(value).__name__} of modules, so their "
        "parameters are not found, loaded or trained. "
        f"Use nn.{'ModuleDict' if isinstance(value, dict) else 'ModuleList'}.",
        stacklevel=3,
    )
