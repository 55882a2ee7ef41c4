"""The sizes of all of a tensor's axes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import SupportsIndex, TypeAlias, cast, overload

from jax.export import is_symbolic_dim

from maxjax._types.dim import Dim, DimLike, Length, StaticDim, SymbolicDim, names_in
from maxjax.errors import UsageError

ShapeLike: TypeAlias = Iterable[DimLike]


def _as_dim(size: DimLike) -> Dim:
    """Converts a size to a `Dim`.

    Under `jax.export` a size may be one of JAX's symbolic dims, which stays as it is.
    """
    is_jaxs = type(size) is not int and is_symbolic_dim(cast(int, size))
    return cast(Dim, size) if is_jaxs else Dim(size)


class Shape(list[Dim]):
    """A list of dims. It equals a list of the same ints and names.

    As the shape of a JAX array does, it joins a tuple with `+`, and can be a dict's key.

    Example:
        >>> from maxjax.graph import Shape
        >>> shape = Shape(["batch", 4])
        >>> print(shape, shape.static_dims, shape == ["batch", 4])
        [batch, 4] [4] True
    """

    def __init__(self, dims: ShapeLike = ()) -> None:
        if isinstance(dims, str) or not hasattr(dims, "__iter__"):
            raise UsageError(f"a shape must be a sequence of sizes, such as [{dims!r}].")
        super().__init__(map(_as_dim, dims))

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self)

    @property
    def static_dims(self) -> list[int]:
        """The sizes of the static axes only."""
        return [dim._plain for dim in self if type(dim) is StaticDim]

    @property
    def parameters(self) -> Iterator[SymbolicDim]:
        """The symbolic dims that the shape depends on."""
        return map(SymbolicDim, names_in(self))

    def is_static(self) -> bool:
        """Whether every size is known."""
        return not names_in(self)

    @overload
    def __getitem__(self, index: SupportsIndex) -> Dim: ...
    @overload
    def __getitem__(self, index: slice) -> Shape: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Dim | Shape:
        found = list.__getitem__(self, index)
        return Shape(found) if isinstance(found, list) else found

    def __add__(self, other: ShapeLike) -> list[Dim]:  # type: ignore[override]
        if isinstance(other, tuple | Shape):
            return Shape([*self, *other])
        return list.__add__(self, cast(list[Dim], other))

    def __radd__(self, other: tuple[DimLike, ...]) -> Shape:
        # A list is left to itself, or `sizes += shape` would no longer extend it.
        return Shape([*other, *self]) if isinstance(other, tuple) else NotImplemented

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self))}]"


_cached_shape = functools.lru_cache(maxsize=1024)(Shape)


def shape_from(sizes: tuple[Length, ...]) -> Shape:
    """Returns a value's shape. Programs ask for it on most lines, so its dims are made once."""
    shape = Shape.__new__(Shape)
    shape.extend(_cached_shape(sizes))
    return shape
