"""The safetensors file around a saved model of any version."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from maxjax._checkpoints.safetensors_header import Header
from maxjax._ir.encoding import Json
from maxjax._kit.body import Data
from maxjax._kit.packed import unpack
from maxjax.dtype import DType
from maxjax.engine._saving.files import reading, replacing
from maxjax.errors import ArgumentError, CompileError, MaxjaxError

FORMAT = "maxjax-model"
NEWEST = 2

# Tensors of any other dtype are stored as their bytes.
_NATIVE_DTYPES = {d for d in DType if d.dtype.kind in "biu" or d.is_half()}
_NATIVE_DTYPES |= {DType.float32, DType.float64}


class ModelFileError(ArgumentError, CompileError):
    """A file is not a saved model that this release can run."""


class Contents(NamedTuple):
    """A file's metadata, and each tensor's bytes, which are mapped and not yet read."""

    path: Path
    version: int
    metadata: Mapping[str, str]
    tensors: Mapping[str, np.ndarray]

    def array(self, key: str, dtype: np.dtype, shape: Json) -> np.ndarray:
        return self.tensors[key].view(dtype).reshape(shape)


def stored_form(weight: Data) -> np.ndarray:
    array = np.asarray(unpack(weight), order="C")
    return array if DType(array.dtype) in _NATIVE_DTYPES else array.reshape(-1).view(np.uint8)


def write(
    path: Path, version: int, metadata: Mapping[str, str], tensors: dict[str, np.ndarray]
) -> None:
    with replacing(path) as draft:
        header = {"format": FORMAT, "version": str(version), **metadata}
        safetensors.numpy.save_file(tensors, draft, header)


def is_model(path: Path) -> bool:
    """Whether a file says that it is a saved model, be it whole or not."""
    if not path.is_file():
        return False
    with reading(path), path.open("rb") as file:
        text = Header.read(file).text
    return text.startswith(b"{") and f'"format":"{FORMAT}"'.encode() in text


def read(path: Path) -> Contents:
    with reading(path), path.open("rb") as file:
        try:
            with safetensors.safe_open(path, "numpy") as checked:
                metadata = checked.metadata() or {}
        except safetensors.SafetensorError as error:
            raise ModelFileError(
                f"{path} is truncated, or is not a saved model: {error}.\n"
                "If Model.save wrote it, copy it again."
            ) from None
        header, data = Header.read(file), np.asarray(np.memmap(path, np.uint8, "r"))
    if metadata.get("format") != FORMAT:
        raise ModelFileError(
            f"{path} is a safetensors file, but not a saved model: it has no program.\n"
            "Pass its tensors as the weights_registry of a Graph."
        )
    with damage_in(path):
        if (version := int(metadata["version"])) > NEWEST:
            raise ModelFileError(
                f"{path} has format version {version}, and this maxjax reads up to {NEWEST}.\n"
                "Upgrade maxjax."
            )
        tensors = {name: data[place] for name, *_, place in header.entries()}
    return Contents(path, version, metadata, tensors)


@contextmanager
def damage_in(path: Path) -> Iterator[None]:
    """Turns the ways in which a wrong description fails to be read into one that names the file."""
    try:
        yield
    except ModelFileError:
        raise
    except (
        MaxjaxError,
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        cause = (
            str(error).partition("\n")[0].rstrip(".")
            if isinstance(error, MaxjaxError)
            else repr(error)
        )
        raise ModelFileError(
            f"{path} is damaged, or is from a newer maxjax: {cause[:300]}.\nSave the model again."
        ) from error
