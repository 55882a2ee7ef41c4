"""Finds a checkpoint's files, and opens them."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from maxjax._dispatch.define import named_in_errors
from maxjax._kit.weights import listed
from maxjax.errors import ArgumentError
from maxjax.graph.weights._files import MissingFileError, PathLike, as_paths, check_file
from maxjax.graph.weights.format import WeightsFormat, weights_format
from maxjax.graph.weights.load_gguf import GGUFWeights
from maxjax.graph.weights.load_safetensors import SafetensorWeights

__all__ = ["load_weights"]

# What to take from a folder, best first. The last two are there to be refused by name.
_IN_A_FOLDER = (
    "model.safetensors.index.json",
    "model.safetensors",
    "*.safetensors.index.json",
    "*.safetensors",
    "*.gguf",
    "*.bin",
    "*.pt*",
)


@named_in_errors
def load_weights(paths: PathLike | Sequence[PathLike]) -> SafetensorWeights | GGUFWeights:
    """Opens a checkpoint, and reads none of its tensors yet.

    The result is a mapping that `load_state_dict`, `compile(weights=)` and `weights_registry` take.

    Args:
        paths: A GGUF file, a safetensors file, an index of shards, a folder that holds one of
            these, or a list of safetensors files.

    Raises:
        ValueError: If a file is missing, damaged or of another format.
    """
    files = [file for path in as_paths(paths) for file in _files_at(path)]
    if weights_format(files) is WeightsFormat.safetensors:
        return SafetensorWeights(files)
    if len(files) > 1:
        names = listed([str(file) for file in files])
        raise ArgumentError(f"only one GGUF file can be read, got {names}.\nPass the one to use.")
    return GGUFWeights(files[0])


def _files_at(path: Path) -> list[Path]:
    if not path.exists():
        raise MissingFileError(f"{path} does not exist.")
    if not path.is_dir():
        return _shards(path) if path.suffix == ".json" else [path]
    for pattern in _IN_A_FOLDER:
        if found := sorted(path.glob(pattern)):
            _check_numbered(found)
            return [file for each in found for file in _files_at(each)]
    raise MissingFileError(f"the folder {path} holds no .safetensors or .gguf file.")


def _shards(index: Path) -> list[Path]:
    check_file(index)
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        shards = [index.parent / name for name in names]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ArgumentError(f"{index} is not an index of shards: JSON with a weight_map.") from None
    for shard in shards:
        if not shard.exists():
            raise MissingFileError(f"the shard {shard} is missing, and {index.name} lists it.")
    return shards


def _check_numbered(files: Sequence[Path]) -> None:
    """Without an index, the names of the shards still tell how many there are."""
    for file in files:
        if match := re.fullmatch(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)", file.name):
            is_from_zero = file.with_name(f"{match[1]}00000{match[3]}").exists()
            for number in range(1, int(match[4]) + (not is_from_zero)):
                if not (shard := file.with_name(f"{match[1]}{number:05}{match[3]}")).exists():
                    raise MissingFileError(f"the shard {shard} is missing.")
