"""Finds a model's files, and reads those of a folder that are no weights."""

import functools
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from huggingface_hub.utils import tqdm
from tokenizers import Tokenizer

from maxjax._checkpoints.files import MissingFileError
from maxjax.errors import ArgumentError, UsageError

# A repository also holds its weights in other formats, which are not worth downloading.
_FILES = (
    "model*.safetensors*",
    "*config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "modules.json",
    "special_tokens_map.json",
    "tokenizer.json",
)

_T = TypeVar("_T")


class _Bar(tqdm):
    """Shows on a terminal only. The hub's own count of files shows anywhere."""

    __init__ = functools.partialmethod(tqdm.__init__, disable=None)


def locate(name: str | os.PathLike[str], *, files: Sequence[str] = _FILES) -> Path:
    """Returns a local folder or file as it is, and otherwise downloads a Hugging Face model once.

    Args:
        files: Patterns for what to download. By default the safetensors, the configurations and
            the tokenizer.
    """
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise UsageError(f"a model is a name, a folder or a GGUF file, got {name!r:.80}.")
    path = Path(name).expanduser()
    if path.exists():
        return path
    if not isinstance(name, str) or path.suffix == ".gguf" or path.is_absolute() or name[0] == ".":
        raise MissingFileError(f"{path} does not exist.")
    try:
        folder = huggingface_hub.snapshot_download(
            name, allow_patterns=list(files), tqdm_class=_Bar
        )
    except Exception as error:  # the hub lets those of its HTTP library through
        raise MissingFileError(
            f"the model {name!r} is no folder, and could not be downloaded: {first_line(error)}"
        ) from error
    if not any(Path(folder).glob("*")):
        raise MissingFileError(
            f"the model {name!r} has none of {', '.join(files)}.\n"
            "If it has GGUF files, download one and pass its path."
        )
    return Path(folder)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def read_file(path: Path, parse: Callable[[Path], _T]) -> _T:
    if not path.is_file():
        raise MissingFileError(f"{path.parent} has no {path.name}.")
    try:
        return parse(path)
    except Exception as error:  # tokenizers raises the base class itself
        raise ArgumentError(f"cannot read {path}: {first_line(error)}") from error


def read_json(path: Path, *, is_optional: bool = False) -> dict[str, object]:
    if is_optional and not path.exists():
        return {}
    given = read_file(path, lambda path: json.loads(path.read_bytes()))
    if not isinstance(given, dict):
        raise ArgumentError(f"cannot read {path}: it holds {given!r:.40}, and no JSON object.")
    return given


def read_tokenizer(folder: str | os.PathLike[str]) -> Tokenizer:
    """Returns a folder's tokenizer, which neither pads nor truncates, whatever its file asks."""
    path = Path(folder, "tokenizer.json")
    tokenizer = read_file(path, lambda path: Tokenizer.from_str(path.read_text("utf-8-sig")))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
