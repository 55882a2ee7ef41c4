"""A tensor whose type is known, and whose values are still in its file."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from maxjax._checkpoints.open_file import OpenFile
from maxjax._kit.weights import CAST_AT_LOAD
from maxjax._types.quantization import QuantizationEncoding


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A quantized one has the shape and dtype of its bytes.

    Attributes:
        nbytes: What it takes in the file.
        read: Gives the values. Nothing keeps them, so each call reads them again.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    nbytes: int
    read: Callable[[], np.ndarray]
    encoding: QuantizationEncoding | None = None

    @classmethod
    def at(
        cls, file: OpenFile, start: int, shape: tuple[int, ...], dtype: np.dtype
    ) -> StoredTensor:
        nbytes = math.prod(shape) * dtype.itemsize
        file.check_reaches(start + nbytes)
        return cls(shape, dtype, nbytes, functools.partial(file.read, start, shape, dtype))

    @classmethod
    def of(cls, array: np.ndarray, encoding: QuantizationEncoding | None) -> StoredTensor:
        return cls(array.shape, array.dtype, array.nbytes, lambda: array, encoding)

    def converts_to(self, dtype: np.dtype) -> bool:
        return {self.dtype.name, dtype.name} <= CAST_AT_LOAD
