"""What the examples share: finding a model's files and reading them, without torch."""

import json
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

import huggingface_hub
import jax
import numpy as np
from tokenizers import Tokenizer

from maxjax import MaxjaxError
from maxjax.graph import weights

# A repository also holds its weights in other formats, which are not worth downloading.
_FILES = ["model*.safetensors*", "*config.json", "tokenizer.json", "chat_template.jinja"]


def fail(message: str) -> NoReturn:
    """Ends the program with one line on stderr, and status 1."""
    sys.exit(f"error: {message}")


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def model_folder(name_or_folder: str | Path) -> Path:
    """Returns a local folder or GGUF file, or the folder of a model that it downloads once."""
    folder = Path(name_or_folder).expanduser()
    if folder.is_dir() or (folder.suffix == ".gguf" and folder.is_file()):
        return folder
    name = str(name_or_folder)
    if folder.suffix == ".gguf":
        fail(f"the file {name!r} does not exist.")
    if folder.is_absolute() or name.startswith(".") or folder.exists():
        fail(f"the model {name!r} is not a folder.")
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=_FILES))
    except (OSError, ValueError) as error:
        fail(f"the model {name!r} is no folder, and could not be downloaded: {first_line(error)}")


def _read(path: Path, parse: Any) -> Any:
    if not path.is_file():
        fail(f"{path.parent} has no {path.name}.")
    try:
        return parse(str(path))
    except Exception as error:  # tokenizers raises the base class itself
        fail(f"cannot read {path}: {first_line(error)}")


def load_config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    return _read(folder / name, lambda path: json.loads(Path(path).read_bytes()))


def open_weights(path: Path) -> weights.SafetensorWeights | weights.GGUFWeights:
    """Returns the tensors of a folder or a file, none of them read yet."""
    try:
        return weights.load_weights(path)
    except (MaxjaxError, OSError) as error:
        fail(f"cannot read the weights: {first_line(error)}")


def load_weights(folder: Path) -> dict[str, np.ndarray]:
    """Returns the weights by name, as read-only views of their files."""
    return {name: np.asarray(tensor) for name, tensor in open_weights(folder).items()}


def load_tokenizer(folder: Path) -> Tokenizer:
    """Returns a tokenizer that neither pads nor truncates, whatever its file asks for."""
    tokenizer = _read(folder / "tokenizer.json", Tokenizer.from_file)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def use_compilation_cache() -> None:
    """Keeps compiled programs on disk for later runs. JAX_COMPILATION_CACHE_DIR moves them."""
    if jax.config.jax_compilation_cache_dir is None:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "maxjax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
