"""Modules that are lists of modules."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from maxjax.errors import UsageError
from maxjax.nn.module import Module

__all__ = ["ModuleList", "Sequential"]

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
