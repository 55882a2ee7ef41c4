"""What callers may pass for an array, and for an operand."""

import numbers
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np

from maxjax._types.dim import Dim, Length


class Shaped(Protocol):
    """An array, or anything that stands for one."""

    @property
    def shape(self) -> tuple[Length, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...


@runtime_checkable
class DLPackArray(Protocol):
    """An array of any library that exports DLPack."""

    def __dlpack__(self, *, stream: Any = None) -> Any: ...

    def __dlpack_device__(self) -> Any: ...


class SupportsNumPy(Protocol):
    def __array__(self) -> np.ndarray: ...


class SupportsJax(Protocol):
    def __jax_array__(self) -> object: ...


class SupportsValue(Protocol):
    def __tensorvalue__(self) -> object: ...


# A tensor, a buffer, a graph's value, or another library's array or wrapper of one.
ArrayLike: TypeAlias = DLPackArray | SupportsNumPy | SupportsJax
TensorLike: TypeAlias = (
    ArrayLike | SupportsValue | complex | numbers.Number | Dim | Sequence["TensorLike"]
)
