"""Says what is wrong with a checkpoint's file that cannot be read."""

import os
from pathlib import Path
from typing import TypeAlias

from maxjax.errors import ArgumentError, UsageError

PathLike: TypeAlias = str | os.PathLike[str]


class MissingFileError(ArgumentError, FileNotFoundError):
    """MAX raises a `ValueError` here, and other libraries a `FileNotFoundError`."""


def as_paths(given: object) -> list[Path]:
    paths = [given] if isinstance(given, str | os.PathLike) else given
    if not (hasattr(paths, "__iter__") and all(map(_is_path, paths := list(paths)))):
        raise UsageError(f"weights are read from a path or a list of them, got {given!r}.")
    return [Path(path).expanduser() for path in paths]


def _is_path(path: object) -> bool:
    return isinstance(path, str | os.PathLike)


def check_file(path: Path) -> None:
    if not path.is_file():
        raise MissingFileError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise ArgumentError(
            f"{path} is a Git LFS pointer, not the file itself.\nFetch it with `git lfs pull`."
        )
    if len(start) < 8:
        raise truncated(path, 8)


def truncated(path: Path, needed: int) -> ArgumentError:
    return ArgumentError(
        f"{path} is truncated: it has {path.stat().st_size:,} bytes, and needs at least "
        f"{needed:,}.\nDownload it again."
    )
