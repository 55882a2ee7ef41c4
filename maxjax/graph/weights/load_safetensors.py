"""Reads safetensors files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from maxjax._checkpoints.files import PathLike, as_paths
from maxjax._checkpoints.folders import Checkpoint
from maxjax._checkpoints.safetensors_header import open_tensors
from maxjax._checkpoints.stored import StoredTensor
from maxjax._graph.cursor import Cursor
from maxjax._graph.weight import Weight
from maxjax._graph.weight_data import WeightData
from maxjax.dtype import DTypeLike
from maxjax.errors import ArgumentError

__all__ = ["SafetensorWeights"]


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
            shards[path], own = open_tensors(path)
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
