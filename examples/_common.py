"""What the examples share: finding a model's files and reading them, without torch."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np
from tokenizers import Tokenizer

from maxjax import InferenceSession, MaxjaxError, models, nn
from maxjax.graph import weights

# Options of generation_config.json that steer the choice of tokens, each with its idle value.
_DECODING = {
    "bad_words_ids": [],
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "repetition_penalty": 1,
    "sequence_bias": [],
}

_T = TypeVar("_T")


class Config(dict[str, Any]):
    """The object in a JSON file. To ask for an option that it lacks ends the program."""

    def __missing__(self, name: str) -> NoReturn:
        fail(f"the model's configuration lacks {name}.")


def fail(message: str) -> NoReturn:
    """Ends the program with one line on stderr, and status 1."""
    sys.exit(f"error: {message}")


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextlib.contextmanager
def errors_as_exits() -> Iterator[None]:
    try:
        yield
    except MaxjaxError as error:
        fail(first_line(error))


def model_folder(name_or_folder: str | Path) -> Path:
    """Returns a local folder, or the folder of a model that it downloads once."""
    with errors_as_exits():
        folder = models.locate(name_or_folder)
    return folder if folder.is_dir() else fail(f"the model {str(folder)!r} is not a folder.")


def read_file(path: Path, parse: Callable[[Path], _T]) -> _T:
    if not path.is_file():
        fail(f"{path.parent} has no {path.name}.")
    try:
        return parse(path)
    except Exception as error:  # tokenizers raises the base class itself
        fail(f"cannot read {path}: {first_line(error)}")


def load_config(folder: Path, name: str = "config.json") -> Config:
    return read_file(folder / name, lambda path: Config(**json.loads(path.read_bytes())))


def optional_config(folder: Path, name: str) -> Config:
    return load_config(folder, name) if (folder / name).exists() else Config()


def require(config: Mapping[str, object], implemented: Mapping[str, object]) -> None:
    """Refuses an option that is given, and has not the one value that the example implements."""
    for name, wanted in implemented.items():
        if (value := config.get(name, wanted)) != wanted:
            fail(f"the model's {name} is {value!r}, but this example needs {wanted!r}.")


def note_unused_decoding(rules: Config) -> None:
    """The command line decides how tokens are chosen, so these are named and not refused."""
    if names := [name for name, idle in _DECODING.items() if rules.get(name) not in (None, idle)]:
        print(f"note: not applying the model's {', '.join(names)}.", file=sys.stderr)


def open_weights(path: Path) -> weights.SafetensorWeights | weights.GGUFWeights:
    """Returns the tensors of a folder or a file, none of them read yet."""
    if (path / "adapter_config.json").exists():
        fail(f"{path} has an adapter_config.json, but this example applies no adapter. Merge it.")
    try:
        own_name = optional_config(path, "config.json").get("transformers_weights")
        return weights.load_weights(path / own_name if own_name else path)
    except (MaxjaxError, OSError) as error:
        fail(f"cannot read the weights: {first_line(error)}")


def load_weights(folder: Path) -> dict[str, np.ndarray]:
    """Reads all the weights, and returns them by name."""
    try:
        return {name: np.asarray(tensor) for name, tensor in open_weights(folder).items()}
    except (MaxjaxError, OSError) as error:
        fail(f"cannot read the weights: {first_line(error)}")


def as_float32(name: str, array: np.ndarray) -> np.ndarray:
    """Refuses integers and 8-bit floats, which mean little without their scales."""
    if array.dtype.name not in ("bfloat16", "float16", "float32", "float64"):
        fail(f"the weight {name!r} is {array.dtype}, but must be a float of 16 bits or more.")
    return array.astype(np.float32, copy=False)


def refuse_unread(names: Iterable[str], idle: str = "") -> None:
    """Refuses tensors that nothing reads, but for those that match `idle`: they change nothing."""
    if unread := sorted(name for name in names if not re.fullmatch(idle, name)):
        more = f" and {len(unread) - 3} more" if unread[3:] else ""
        fail(f"this example does not apply the model's {', '.join(map(repr, unread[:3]))}{more}.")


def renamed_state(tensors: Mapping[str, _T], rename: Callable[[str], str]) -> dict[str, _T]:
    sources: dict[str, str] = {}
    for name in tensors:
        if (other := sources.setdefault(rename(name), name)) != name:
            fail(f"the model has both {other!r} and {name!r}, which are the same weight.")
    return {new: tensors[old] for new, old in sources.items()}


def load_into(
    model: nn.Module, tensors: Mapping[str, object], rename: Callable[[str], str], idle: str = ""
) -> None:
    """Gives a model its parameters, and refuses what is left over as `refuse_unread` does."""
    parameters = dict(model.parameters)
    refuse_unread((name for name in tensors if rename(name) not in parameters), idle)
    with errors_as_exits():
        model.load_state_dict(renamed_state(tensors, rename), strict=False)


def load_tokenizer(folder: Path) -> Tokenizer:
    with errors_as_exits():
        return models.read_tokenizer(folder)


def use_compilation_cache() -> None:
    """Keeps compiled programs on disk for later runs, unless the user has named a cache."""
    is_named = os.environ.get("MAXJAX_CACHE") or jax.config.jax_compilation_cache_dir
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    try:
        InferenceSession(cache=None if is_named else caches / "maxjax")
    except MaxjaxError as error:
        print(f"note: compiling without a cache: {first_line(error)}", file=sys.stderr)
