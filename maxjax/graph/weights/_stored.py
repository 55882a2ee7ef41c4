"""A tensor whose type is known, and whose values are still in its file."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from maxjax._types.quantization import QuantizationEncoding


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A quantized one has the shape and dtype of its bytes.

    Attributes:
        raw: Its part of the mapped file.
        decode: Gives the values from `raw`, where they are not `raw` itself.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    raw: np.ndarray
    encoding: QuantizationEncoding | None = None
    decode: Callable[[np.ndarray], np.ndarray] | None = None

    @classmethod
    def of(cls, raw: np.ndarray, encoding: QuantizationEncoding | None = None) -> "StoredTensor":
        return cls(raw.shape, raw.dtype, raw, encoding)

    def read(self) -> np.ndarray:
        return self.raw if self.decode is None else self.decode(self.raw)

    def converts_to(self, dtype: np.dtype) -> bool:
        """8-bit floats are left out: they mean little without the scales stored beside them."""
        return {self.dtype.name, dtype.name} <= {"bfloat16", "float16", "float32", "float64"}


def release(array: object) -> None:
    """Gives back the pages of the read-only file that an array maps. They are read again on use."""
    while isinstance(array, np.ndarray):
        array = array.base
    if isinstance(array, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        with memoryview(array) as view:
            if view.readonly:
                array.madvise(mmap.MADV_DONTNEED)
