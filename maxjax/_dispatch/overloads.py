"""What type checkers see of an op: arrays in give arrays out, and anything else a Tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

import numpy as np
from jax import Array

if TYPE_CHECKING:
    from maxjax.tensor import Tensor

P = ParamSpec("P")
FromArrays = TypeVar("FromArrays", covariant=True)
FromTensors = TypeVar("FromTensors", covariant=True)


class Function(Protocol[P, FromArrays, FromTensors]):
    """An op, typed by its first two arguments. `P` is its signature after the first."""

    __name__: str

    @overload
    def __call__(self, x: Array, /, *args: P.args, **kwargs: P.kwargs) -> FromArrays: ...
    @overload  # or an empty shape would pass for a list of arrays
    def __call__(self, x: Sequence[int], /, *args: P.args, **kwargs: P.kwargs) -> FromTensors: ...
    @overload
    def __call__(self, x: Sequence[Array], /, *args: P.args, **kwargs: P.kwargs) -> FromArrays: ...
    @overload
    def __call__(
        self, x: Tensor | np.ndarray | complex, y: Array, /, *args: Any, **kwargs: Any
    ) -> FromArrays: ...
    @overload
    def __call__(self, x: object, /, *args: P.args, **kwargs: P.kwargs) -> FromTensors: ...
    @overload
    def __call__(self, **kwargs: Any) -> Any: ...


class Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[Concatenate[Any, P], Array], /
    ) -> Function[P, Array, Tensor]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[Any, P], Sequence[Array]], /
    ) -> Function[P, list[Array], list[Tensor]]: ...
