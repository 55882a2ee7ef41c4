"""Format version 1: JAX's export of the whole model, and a description of its edges."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from maxjax._ir.decoding import read_size
from maxjax._kit.checks import Check
from maxjax._types.device import DeviceRef
from maxjax._types.dim import Dim, StaticDim
from maxjax._types.tensor_type import BufferType, TensorType, Type
from maxjax.dtype import DType
from maxjax.engine._saving import container
from maxjax.engine._saving.constraints import Constraint
from maxjax.engine._saving.exporting import UnreadableExport, check_class, check_name, deserialize
from maxjax.engine._weights import place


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
            {"error": check_name(check.error), "op": check.op, "message": check.message}
            for check in saved.checks
        ],
        "draws": saved.draws,
    }
    tensors = {f"weight.{i}": container.stored_form(x) for i, x in enumerate(saved.weights)}
    tensors["program"] = np.frombuffer(saved.program.serialize(), np.uint8)
    container.write(path, 1, {"model": json.dumps(description)}, tensors)


def _describe(value: Any) -> dict[str, Any]:
    shape = [int(size) if isinstance(size, int | StaticDim) else str(size) for size in value.shape]
    return {"dtype": DType(value.dtype).name, "shape": shape}


def read(contents: container.Contents, device: DeviceRef) -> SavedModel:
    """Returns a file's model, with its types and weights on `device`."""
    with container.damage_in(contents.path):
        try:
            return _parse(json.loads(contents.metadata["model"]), contents, device)
        except UnreadableExport as error:
            raise container.ModelFileError(f"{contents.path} {error}") from error


def _parse(
    description: dict[str, Any], contents: container.Contents, device: DeviceRef
) -> SavedModel:
    def type_of(entry: dict[str, Any], kind: Any = TensorType) -> Any:
        return kind(entry["dtype"], [read_size(size) for size in entry["shape"]], device)

    def weight(number: int, entry: dict[str, Any]) -> jax.Array:
        array = contents.array(f"weight.{number}", DType(entry["dtype"]).dtype, entry["shape"])
        return place(array, device)

    inputs = description["inputs"]
    return SavedModel(
        name=description["name"],
        input_types=[type_of(e, BufferType if e["buffer"] else TensorType) for e in inputs],
        output_types=list(map(type_of, description["outputs"])),
        written=[position for position, entry in enumerate(inputs) if entry["written"]],
        constraints=[
            Constraint(Dim(read_size(left)), relation, Dim(read_size(right)))
            for left, relation, right in description["constraints"]
        ],
        checks=[
            Check(check_class(check["error"]), check["op"], check["message"])
            for check in description["checks"]
        ],
        draws=description["draws"],
        program=deserialize(contents.tensors["program"].tobytes(), description["jax"]),
        weights=[weight(number, entry) for number, entry in enumerate(description["weights"])],
    )
