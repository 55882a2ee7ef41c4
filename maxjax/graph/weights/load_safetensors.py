"""Reads safetensors files."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from maxjax.dtype import DType, DTypeLike
from maxjax.errors import ArgumentError, DTypeError
from maxjax.graph.weight import Weight
from maxjax.graph.weights._cursor import Cursor
from maxjax.graph.weights._files import PathLike, as_paths, mapped, truncated
from maxjax.graph.weights._stored import StoredTensor
from maxjax.graph.weights.weights import WeightData

__all__ = ["SafetensorWeights"]

_DTYPES = {
    "BOOL": DType.bool,
    "BF16": DType.bfloat16,
    "C64": DType.complex64,
    "F8_E4M3": DType.float8_e4m3fn,
    "F8_E4M3FNUZ": DType.float8_e4m3fnuz,
    "F8_E5M2": DType.float8_e5m2,
    "F8_E5M2FNUZ": DType.float8_e5m2fnuz,
    "F8_E8M0": DType.float8_e8m0fnu,
    **{f"F{bits}": DType(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": DType(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": DType(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class SafetensorWeights(Cursor):
    """The tensors of some safetensors files, as `Weights`. Of a repeated name, the last counts."""

    def __init__(self, filepaths: PathLike | Sequence[PathLike]) -> None:
        tensors: dict[str, StoredTensor] = {}
        metadata: dict[str, object] = {}
        for path in as_paths(filepaths):
            data = mapped(path)
            start = 8 + int.from_bytes(data[:8].tobytes(), "little")
            header = _read_header(path, data, start)
            metadata |= header.pop("__metadata__", {}) or {}  # it may be null
            # The library would copy each tensor, and gives NumPy no 8-bit floats.
            for name, entry in header.items():
                if (dtype := _DTYPES.get(entry["dtype"])) is None:
                    raise DTypeError(f"{name!r} in {path} is {entry['dtype']}, which is not read.")
                raw = data[start:][slice(*entry["data_offsets"])]
                tensors[name] = StoredTensor.of(raw.view(dtype.dtype).reshape(entry["shape"]))
        super().__init__(tensors, metadata)

    def allocate_as_bytes(self, dtype: DTypeLike | None = None) -> Weight:
        """Returns a uint8 `Weight` for this tensor's bytes, which lengthen its last axis."""
        data = np.atleast_1d(self).view(np.uint8)
        return self._allocate(WeightData.from_numpy(data, self.name))


def _read_header(path: Path, data: np.ndarray, start: int) -> dict[str, dict]:
    import safetensors  # on first use, to keep `import maxjax` quick

    try:
        with safetensors.safe_open(path, "numpy"):
            return json.loads(data[8:start].tobytes())
    except safetensors.SafetensorError as error:
        if (needed := _promised_size(data, start)) > len(data):
            raise truncated(path, needed) from None
        raise ArgumentError(f"{path} is not a valid safetensors file: {error}") from None


def _promised_size(data: np.ndarray, start: int) -> int:
    """Returns the size that a refused file's header gives, or 0 if that makes no sense."""
    if data[8:9].tobytes() not in (b"{", b""):
        return 0
    if start > len(data):
        return start
    try:
        entries = json.loads(data[8:start].tobytes()).values()
        return start + max(x["data_offsets"][1] for x in entries if "data_offsets" in x)
    except (ValueError, TypeError, LookupError):
        return 0
