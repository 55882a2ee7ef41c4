"""Decides which files of a folder are its checkpoint, and reads an index of shards."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from maxjax._checkpoints.files import MissingFileError, check_file
from maxjax._kit.weights import listed
from maxjax.errors import ArgumentError

_INDEX = ".index.json"
_NUMBERED = re.compile(r"(.*)-\d{5}-of-(\d{5})\.safetensors")


class Checkpoint(NamedTuple):
    """The files of one checkpoint, and the one that its index names for each tensor."""

    files: list[Path]
    homes: Mapping[str, Path] = {}


def checkpoint_at(path: Path) -> Checkpoint:
    if not path.exists():
        raise MissingFileError(f"{path} does not exist.")
    if path.is_dir():
        return _in_folder(path)
    return _indexed(path) if path.suffix == ".json" else Checkpoint([path])


def _in_folder(folder: Path) -> Checkpoint:
    # As in transformers: saving one file over shards leaves their index behind.
    for usual in (folder / "model.safetensors", folder / f"model.safetensors{_INDEX}"):
        if usual.is_symlink() or usual.exists():
            return checkpoint_at(usual)
    files = sorted(x for x in folder.iterdir() if not (x.name.startswith(".") or x.is_dir()))
    candidates = _candidates(files)
    if len(candidates) > 1:
        names = listed([x.name for x in candidates])
        raise ArgumentError(
            f"the folder {folder} holds several checkpoints: {names}.\n"
            "Pass the one to use, or a list of the files that belong together."
        )
    if candidates:
        return _numbered(candidates[0]) or checkpoint_at(candidates[0])
    if pickles := [x for x in files if x.suffix in (".bin", ".pt", ".pth", ".ckpt")]:
        return Checkpoint(pickles[:1])  # to be refused by name
    raise MissingFileError(f"the folder {folder} holds no .safetensors or .gguf file.")


def _candidates(files: list[Path]) -> list[Path]:
    """Returns one file for each checkpoint: its index, its first shard or its only file."""
    indexes = [x for x in files if x.name.endswith(f".safetensors{_INDEX}")]
    shards = {shard for index in indexes for shard in _homes(index).values()}
    found: dict[object, Path] = {}
    for index in indexes:
        single = index.with_name(index.name.removesuffix(_INDEX))
        found[single.name] = single if single in files and single not in shards else index
    for file in files:
        if file.suffix in (".safetensors", ".gguf") and file not in shards:
            match = _NUMBERED.fullmatch(file.name)
            found.setdefault(match.groups() if match else file.name, file)
    return list(found.values())


def _homes(index: Path) -> dict[str, Path]:
    check_file(index)
    try:
        names = json.loads(index.read_bytes())["weight_map"]
        return {name: index.parent / shard for name, shard in names.items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ArgumentError(f"{index} is not an index of shards: JSON with a weight_map.") from None


def _indexed(index: Path) -> Checkpoint:
    homes = _homes(index)
    if not (shards := sorted(set(homes.values()))):
        raise ArgumentError(f"{index} lists no tensor.")
    for shard in shards:
        if not shard.exists():
            raise MissingFileError(f"the shard {shard} is missing, and {index.name} lists it.")
    return Checkpoint(shards, homes)


def _numbered(first: Path) -> Checkpoint | None:
    """Finds a checkpoint's shards without an index, by the count in the first one's name."""
    if not (match := _NUMBERED.fullmatch(first.name)):
        return None
    stem, count = match.groups()
    shards = [
        first.with_name(f"{stem}-{number:05}-of-{count}.safetensors")
        for number in range(int(count) + 1)
    ]
    if not shards[0].exists():
        del shards[0]
    elif not shards[-1].exists():  # some count from 0, and of those some end at the count
        del shards[-1]
    for shard in shards:
        if not shard.exists():
            raise MissingFileError(f"the shard {shard} is missing.")
    return Checkpoint(shards)
