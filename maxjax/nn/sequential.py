"""Modules that are lists or dicts of modules."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, TypeVar

from maxjax.errors import ArgumentError, UsageError
from maxjax.nn import _marks
from maxjax.nn.module import Module
from maxjax.tensor import Tensor

__all__ = ["ModuleDict", "ModuleList", "Sequential"]

_T = TypeVar("_T")


class ModuleList(list[_T], Module[..., Any]):
    """A list whose members are children, named "0", "1" and so on.

    Example:
        >>> from maxjax import nn
        >>> [name for name, _ in nn.ModuleList(nn.RMSNorm(4) for _ in range(2)).parameters]
        ['0.weight', '1.weight']
    """

    __hash__ = object.__hash__  # type: ignore[assignment]
    __repr__ = Module.__repr__

    def __rich_repr__(self) -> Iterable[object]:
        yield from self


class Sequential(ModuleList[_T]):
    """Passes its input through each member in turn. A member may also be a plain function.

    Example:
        >>> from maxjax import nn
        >>> model = nn.Sequential(nn.Linear(4, 8), F.relu, nn.Linear(8, 2))
        >>> print(model(Tensor.ones([5, 4])).shape)
        [5, 2]
        >>> nn.Sequential(F.relu, F.tanh)
        Sequential(relu, tanh)
    """

    def __init__(self, *modules: Callable[[Any], Any]) -> None:
        for position, module in enumerate(modules):
            if not callable(module):
                raise UsageError(
                    f"Sequential: member {position} must be a module or a function, got "
                    f"{type(module).__name__}.\nPass each by itself: Sequential(*modules)."
                )
        super().__init__(modules)  # type: ignore[arg-type]

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Sequential(*found) if isinstance(index, slice) else found

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)  # type: ignore[operator]
        return x


class ModuleDict(Module[..., Any], MutableMapping[str, _T]):
    """A dict whose members are children, named by their keys. They are its attributes too.

    A member may also be a plain function, or a `Tensor`, which is then a parameter.

    Example:
        >>> from maxjax import nn
        >>> [name for name, _ in nn.ModuleDict({"a": nn.RMSNorm(4)}, b=nn.RMSNorm(2)).parameters]
        ['a.weight', 'b.weight']
    """

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(
        self, modules: Mapping[str, _T] | Iterable[tuple[str, _T]] = (), /, **named: _T
    ) -> None:
        self.update(modules, **named)

    def __setitem__(self, key: str, member: _T) -> None:
        if not isinstance(key, str):
            raise UsageError(f"ModuleDict: a key must be a string, got {key!r}.")
        if not key or "." in key:
            raise ArgumentError(f"ModuleDict: a key must not be empty or hold a dot, got {key!r}.")
        if key in dir(type(self)) or key in _marks.ALL:
            raise ArgumentError(f"ModuleDict: the key {key!r} would hide the dict's own {key}.")
        if not _is_member(member):
            raise UsageError(
                f"ModuleDict: {key!r} must be a module, a function or a Tensor, got "
                f"{type(member).__name__}."
            )
        vars(self)[key] = member

    def __getitem__(self, key: str) -> _T:
        if not _is_member(vars(self).get(key)):
            raise KeyError(key)
        return vars(self)[key]

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        del vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return (key for key, value in vars(self).items() if _is_member(value))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __rich_repr__(self) -> Iterable[object]:
        yield from self.items()


def _is_member(value: object) -> bool:
    return callable(value) or isinstance(value, Tensor)
