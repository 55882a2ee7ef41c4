"""What a checkpoint offers, and the data of one tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, TypeAlias, runtime_checkable

import numpy as np
import numpy.typing as npt

from maxjax._dispatch import host
from maxjax._graph.weight import Weight
from maxjax._kit.weights import cast_weight
from maxjax._types.arrays import ArrayLike
from maxjax._types.device import DeviceLike
from maxjax._types.quantization import EncodingLike, QuantizationEncoding
from maxjax._types.shape import Shape, ShapeLike
from maxjax.driver import Buffer, _now
from maxjax.dtype import DType, DTypeLike
from maxjax.ops.quantized import dequantize


@dataclass(repr=False)
class WeightData:
    """A named array, which is taken wherever a weight is.

    Attributes:
        data: From a checkpoint, a NumPy array that no longer depends on the file.
        shape: That of `data`, so in bytes if it is quantized.

    Example:
        >>> WeightData.from_numpy(np.ones((2, 3), "float32"), "w").astype(DType.bfloat16)
        WeightData(DType.bfloat16, [Dim(2), Dim(3)])
    """

    data: ArrayLike
    name: str
    dtype: DType
    shape: Shape
    quantization_encoding: QuantizationEncoding | None = None

    @classmethod
    def from_numpy(cls, arr: np.ndarray, name: str) -> WeightData:
        """Wraps an array, without copying it."""
        return cls(arr, name, DType(arr.dtype), Shape(arr.shape))

    def to_buffer(self) -> Buffer:
        """Makes `data` a `Buffer`, and returns it."""
        if not isinstance(self.data, Buffer):
            self.data = Buffer.from_dlpack(self.data)
        return self.data

    def astype(self, dtype: DTypeLike) -> WeightData:
        """Returns itself if it has this dtype, and otherwise its values cast, and dequantized.

        Raises:
            ValueError: If a finite float would become an infinity.
        """
        if (dtype := DType(dtype)) == self.dtype:
            return self
        values = host.as_numpy(self.data)
        if (encoding := self.quantization_encoding) and encoding.is_gguf:
            values = _now(dequantize, encoding, values).to_numpy()
        return WeightData.from_numpy(cast_weight(self.name, values, dtype.dtype), self.name)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(host.as_numpy(self.data), dtype, copy=copy)

    def __dlpack__(self, **options: object) -> object:
        # NumPy exports no bfloat16, and an importer might write to the array.
        is_numpy = isinstance(self.data, np.ndarray)
        buffer = Buffer.from_numpy(np.asarray(self)) if is_numpy else Buffer.from_dlpack(self.data)
        return buffer.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return getattr(self.data, "__dlpack_device__", lambda: (1, 0))()

    def __repr__(self) -> str:
        return f"WeightData({self.dtype}, {self.shape!r})"


@runtime_checkable
class Weights(Protocol):
    """A place in a checkpoint. An attribute or an index leads deeper: `weights.layers[0].bias`."""

    @property
    def name(self) -> str:
        """The dotted name so far, which is empty at the root."""

    @property
    def allocated_weights(self) -> dict[str, ArrayLike]:
        """The data of all that was allocated from this checkpoint, for `weights_registry`."""

    def __getattr__(self, attr: str) -> Weights: ...

    def __getitem__(self, idx: int | str) -> Weights: ...

    def exists(self) -> bool:
        """Whether a tensor has exactly this name."""

    def items(self) -> Iterable[tuple[str, Weights]]:
        """Yields the full name and the place of each tensor at or below this one."""

    def data(self) -> WeightData:
        """Returns the tensor of this name, or raises a `KeyError`."""

    def allocate(
        self,
        dtype: DTypeLike | None = None,
        shape: ShapeLike | None = None,
        quantization_encoding: EncodingLike | None = None,
        device: DeviceLike | None = None,
    ) -> Weight:
        """Returns a `Weight` for this tensor. What is given is checked, and never converted."""


WeightsAdapter: TypeAlias = Callable[..., dict[str, WeightData]]
