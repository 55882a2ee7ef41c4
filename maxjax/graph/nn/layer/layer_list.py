"""A list of layers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from maxjax.errors import ArgumentError, UsageError
from maxjax.graph.nn.layer.layer import Module

__all__ = ["LayerList"]


class LayerList(Module):
    """Holds layers as the children `"0"`, `"1"` and so on. A call runs them in turn.

    The first gets all the arguments, and each other the result before it. A plain function may be
    a member: it keeps its number, and has no weights.

    Attributes:
        layers: The list itself.
    """

    def __init__(self, layers: Iterable[Callable[..., Any]]) -> None:
        if not isinstance(layers, Iterable):
            raise UsageError(f"{type(self).__name__} takes one list of layers.")
        self.layers: list[Any] = list(layers)

    @property
    def sublayers(self) -> dict[str, Module]:
        """The members that are modules by their positions, and any other children."""
        members = {str(i): x for i, x in enumerate(self.layers) if isinstance(x, Module)}
        return members | super().sublayers

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.layers:
            raise ArgumentError(f"an empty {type(self).__name__} cannot be called.")
        result = self.layers[0](*args, **kwargs)
        for layer in self.layers[1:]:
            result = layer(result)
        return result

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __getitem__(self, i: int | slice) -> Any:
        return self.layers[i]

    def __setitem__(self, i: int, layer: Callable[..., Any]) -> None:
        self.layers[i] = layer

    def __delitem__(self, i: int | slice) -> None:
        del self.layers[i]

    def insert(self, i: int, layer: Callable[..., Any]) -> None:
        self.layers.insert(i, layer)

    def append(self, layer: Callable[..., Any]) -> None:
        self.layers.append(layer)

    def extend(self, layers: Iterable[Callable[..., Any]]) -> None:
        self.layers.extend(list(layers))
