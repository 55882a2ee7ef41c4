"""What a recorder makes of a call: a `Node`, and a `Symbol` for each result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from maxjax._kit.dtypes import index_dtype
from maxjax._kit.op import Op
from maxjax._kit.shapes import is_static
from maxjax._types.device import DeviceRef

if TYPE_CHECKING:
    from maxjax._dispatch.recorder import Recorder


@dataclass(eq=False, slots=True, repr=False)
class Symbol:
    """A value that has a type but is not computed yet."""

    shape: tuple[Any, ...]
    dtype: np.dtype
    device: DeviceRef
    recorder: Recorder


@dataclass(frozen=True, slots=True)
class SizeOperand:
    """A named dim, or a shape with one, used as an integer operand."""

    sizes: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: np.dtype = np.dtype(np.int64)  # noqa: RUF009

    def map_sizes(self, convert: Callable[[Any], Any]) -> SizeOperand:
        return SizeOperand(convert(self.sizes), self.shape)

    def evaluate(self) -> Any:
        """Returns the array, once the dims have been given their sizes."""
        sizes = self.sizes
        if all(map(is_static, sizes)):
            return np.array(sizes, np.int64).reshape(self.shape)
        return jnp.stack([jnp.asarray(size, index_dtype()) for size in sizes]).reshape(self.shape)


@dataclass(eq=False, slots=True, repr=False)
class Node:
    op: Op
    statics: tuple[Any, ...]
    inputs: list[Any]  # symbols, arrays and size operands
    outputs: list[Symbol]
    device: DeviceRef
    names: tuple[str, ...]  # of the dims whose values the call needs
    origin: str  # the user's file and line
