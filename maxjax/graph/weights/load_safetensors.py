"""Reads safetensors files."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from maxjax._checkpoints.files import PathLike, as_paths
from maxjax._checkpoints.folders import Checkpoint
from maxjax._checkpoints.open_file import OpenFile
from maxjax._checkpoints.stored import StoredTensor
from maxjax._graph.cursor import Cursor
from maxjax._graph.weight import Weight
from maxjax._graph.weight_data import WeightData
from maxjax.dtype import DType, DTypeLike
from maxjax.errors import ArgumentError, DTypeError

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
        super().__init__(*_contents([Checkpoint([path]) for path in as_paths(filepaths)]))

    @classmethod
    def _of(cls, checkpoints: Sequence[Checkpoint]) -> Self:
        weights = cls([])
        weights._tensors, weights._metadata = _contents(checkpoints)
        return weights

    def allocate_as_bytes(self, dtype: DTypeLike | None = None) -> Weight:
        """Returns a uint8 `Weight` for this tensor's bytes, which lengthen its last axis."""
        data = np.atleast_1d(self).view(np.uint8)
        return self._allocate(WeightData.from_numpy(data, self.name))


def _contents(
    checkpoints: Sequence[Checkpoint],
) -> tuple[dict[str, StoredTensor], dict[str, object]]:
    tensors: dict[str, StoredTensor] = {}
    metadata: dict[str, object] = {}
    for checkpoint in checkpoints:
        shards = {}
        for path in checkpoint.files:
            shards[path], own = _open(path)
            metadata |= own
        tensors |= _joined(shards, checkpoint)
    return tensors, metadata


def _joined(
    shards: dict[Path, dict[str, StoredTensor]], checkpoint: Checkpoint
) -> dict[str, StoredTensor]:
    """Takes each tensor from the shard that the index names, or else from the one that has it."""
    homes = dict(checkpoint.homes)
    for name, path in homes.items():
        if name not in shards[path]:
            raise ArgumentError(f"{path} has no tensor {name!r}, though the index says so.")
    for path, tensors in shards.items():
        for name in tensors:
            if homes.setdefault(name, path) != path and name not in checkpoint.homes:
                raise ArgumentError(
                    f"both {homes[name]} and {path} hold {name!r}, and no index says which counts."
                )
    return {name: shards[path][name] for name, path in homes.items()}


def _open(path: Path) -> tuple[dict[str, StoredTensor], dict[str, object]]:
    """The library only checks the file: it would map it, and gives NumPy no 8-bit floats."""
    import safetensors  # on first use, to keep `import maxjax` quick

    file = OpenFile(path)
    length = int.from_bytes(file.stream.read(8), "little")
    try:
        with safetensors.safe_open(path, "numpy"):
            text = file.stream.read(length)
    except safetensors.SafetensorError as error:
        file.check_reaches(_promised_size(file, length))
        raise ArgumentError(f"{path} is not a valid safetensors file: {error}") from None
    file.check_unchanged()
    header, tensors = json.loads(text), {}
    metadata = header.pop("__metadata__", {}) or {}  # it may be null
    for name, entry in header.items():
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            raise DTypeError(f"{name!r} in {path} is {entry['dtype']}, which is not read.")
        start = 8 + length + entry["data_offsets"][0]
        tensors[name] = StoredTensor.at(file, start, tuple(entry["shape"]), dtype.dtype)
    return tensors, metadata


def _promised_size(file: OpenFile, length: int) -> int:
    """Returns the size that a refused file's header gives, or 0 if that makes no sense."""
    if file.stream.peek(1)[:1] not in (b"{", b""):
        return 0
    if (start := 8 + length) > file.size:
        return start
    try:
        entries = json.loads(file.stream.read(length)).values()
        return start + max(x["data_offsets"][1] for x in entries if "data_offsets" in x)
    except (ValueError, TypeError, LookupError):
        return 0
