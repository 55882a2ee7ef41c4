"""The file of a saved model. docs/saved-models.md specifies it, and every release must read it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from maxjax import errors
from maxjax._kit.checks import Check
from maxjax._types.device import DeviceRef
from maxjax._types.dim import StaticDim, parse_dim
from maxjax._types.tensor_type import BufferType, TensorType, Type
from maxjax.dtype import DType
from maxjax.engine._constraints import Constraint
from maxjax.engine._weights import place
from maxjax.errors import ArgumentError, CompileError, MaxjaxError

FORMAT = "maxjax-model"
VERSION = 1

# Weights of any other dtype are stored as their bytes.
_NATIVE_DTYPES = {d for d in DType if d.dtype.kind in "biu" or d.is_half()}
_NATIVE_DTYPES |= {DType.float32, DType.float64}


class ModelFileError(ArgumentError, CompileError):
    """A file is not a saved model that this release can run."""


@dataclass(frozen=True)
class SavedModel:
    """What a file holds.

    Attributes:
        written: The positions of the inputs that the program stores into.
        checks: In their messages, `{name}` stands for the size of a named dim.
        program: Takes the inputs, the weights and, if it `draws`, the random state. Gives the
            outputs, the new value of each written input and, if there are `checks`, their status.
    """

    name: str
    input_types: Sequence[Type]
    output_types: Sequence[TensorType]
    written: Sequence[int]
    constraints: Sequence[Constraint]
    checks: Sequence[Check]
    draws: bool
    program: jax.export.Exported
    weights: Sequence[Any]


def write(saved: SavedModel, path: Path) -> None:
    import safetensors.numpy

    from maxjax.engine._files import replacing

    description = {
        "name": saved.name,
        "jax": jax.__version__,
        "inputs": [
            {**_describe(t), "buffer": isinstance(t, BufferType), "written": i in saved.written}
            for i, t in enumerate(saved.input_types)
        ],
        "outputs": list(map(_describe, saved.output_types)),
        "weights": list(map(_describe, saved.weights)),
        "constraints": [list(map(str, constraint)) for constraint in saved.constraints],
        "checks": [
            {"error": _public_name(check.error), "op": check.op, "message": check.message}
            for check in saved.checks
        ],
        "draws": saved.draws,
    }
    metadata = {"format": FORMAT, "version": str(VERSION), "model": json.dumps(description)}
    tensors = {f"weight.{i}": _stored_form(weight) for i, weight in enumerate(saved.weights)}
    tensors["program"] = np.frombuffer(saved.program.serialize(), np.uint8)

    with replacing(path) as draft:
        safetensors.numpy.save_file(tensors, draft, metadata)


def _describe(value: Any) -> dict[str, Any]:
    shape = [int(size) if isinstance(size, int | StaticDim) else str(size) for size in value.shape]
    return {"dtype": DType(value.dtype).name, "shape": shape}


def _public_name(error: type[MaxjaxError]) -> str:
    return next(c.__name__ for c in error.__mro__ if c.__name__ in errors.__all__)


def _stored_form(weight: Any) -> np.ndarray:
    array = np.asarray(weight, order="C")
    return array if DType(array.dtype) in _NATIVE_DTYPES else array.reshape(-1).view(np.uint8)


def read(path: Path, device: DeviceRef) -> SavedModel:
    """Returns a file's model, with its types and weights on `device`."""
    import safetensors

    from maxjax.engine._files import reading

    with reading(path):
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                _check_format(metadata, path)
                return _parse(json.loads(metadata["model"]), file, path, device)
        except ModelFileError:
            raise
        except safetensors.SafetensorError as error:
            raise ModelFileError(
                f"{path} is truncated, or is not a saved model: {error}.\n"
                "If Model.save wrote it, copy it again."
            ) from None
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise ModelFileError(f"{path} is damaged: {error!r}.\nSave the model again.") from error


def _check_format(metadata: dict[str, str], path: Path) -> None:
    if metadata.get("format") != FORMAT:
        raise ModelFileError(
            f"{path} is a safetensors file, but not a saved model: it has no program.\n"
            "Pass its tensors as the weights_registry of a Graph."
        )
    if int(metadata["version"]) > VERSION:
        raise ModelFileError(
            f"{path} has format version {metadata['version']}, and this maxjax reads up to "
            f"{VERSION}.\nUpgrade maxjax."
        )


def _parse(description: dict[str, Any], file: Any, path: Path, device: DeviceRef) -> SavedModel:
    def type_of(entry: dict[str, Any], kind: Any = TensorType) -> Any:
        return kind(entry["dtype"], [parse_dim(str(size)) for size in entry["shape"]], device)

    def weight(number: int, entry: dict[str, Any]) -> jax.Array:
        stored = file.get_tensor(f"weight.{number}")
        array = stored.view(DType(entry["dtype"]).dtype).reshape(entry["shape"])
        return place(array, device)

    inputs = description["inputs"]
    return SavedModel(
        name=description["name"],
        input_types=[type_of(e, BufferType if e["buffer"] else TensorType) for e in inputs],
        output_types=list(map(type_of, description["outputs"])),
        written=[position for position, entry in enumerate(inputs) if entry["written"]],
        constraints=[
            Constraint(parse_dim(left), relation, parse_dim(right))
            for left, relation, right in description["constraints"]
        ],
        checks=[
            Check(getattr(errors, check["error"], MaxjaxError), check["op"], check["message"])
            for check in description["checks"]
        ],
        draws=description["draws"],
        program=_program(file.get_tensor("program"), description["jax"], path),
        weights=[weight(number, entry) for number, entry in enumerate(description["weights"])],
    )


def _program(data: np.ndarray, written_by: str, path: Path) -> jax.export.Exported:
    try:
        with jax.enable_x64(True):
            program = jax.export.deserialize(bytearray(data))
            program.mlir_module()  # JAX would not parse it until the first call
    except Exception as error:  # each layer of the encoding fails in its own way
        raise ModelFileError(
            f"JAX {jax.__version__} cannot read the program in {path}, which JAX {written_by} "
            "wrote.\nIf that is newer, upgrade JAX; if not, the file is damaged."
        ) from error
    return program
