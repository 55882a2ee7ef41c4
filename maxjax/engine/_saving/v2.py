"""Format version 2: the `Program` as JSON, with its weights by name."""

import dataclasses
import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maxjax._ir.decoding import Place, decode, read_device, typed
from maxjax._ir.encoding import Json, encode
from maxjax._ir.program import Kind, Program, Value
from maxjax._ir.verifying import verify
from maxjax._kit.signature import dims_in
from maxjax._types.device import DeviceRef
from maxjax._types.dim import names_in
from maxjax.engine._binding import Arrays, recorded_array
from maxjax.engine._buckets import Buckets, BucketsLike
from maxjax.engine._forms import decode_form, encode_form
from maxjax.engine._inputs import check_solvable
from maxjax.engine._plan import Interface, Plan
from maxjax.engine._saving import container, retired, v1  # noqa: F401  (they define ops that files name)
from maxjax.engine._saving.container import Contents, ModelFileError, damage_in
from maxjax.engine._saving.kernels import check_exports, store_kernels

_ARRAYS = Kind.WEIGHT, Kind.CONSTANT


class Saved(NamedTuple):
    """What a file holds. `keys` has the name of the tensor for each weight and constant."""

    interface: Interface
    program: Program
    keys: dict[Value, str]
    checksums: Mapping[str, int]
    buckets: BucketsLike
    check_indices: bool


def write(plan: Plan, arrays: Arrays, path: Path) -> None:
    program, options = plan.recorded, plan.options
    tensors: dict[str, np.ndarray] = {}
    inputs = list(program.inputs)
    for position, (value, kind, name) in enumerate(inputs):
        if kind in _ARRAYS:
            key = name or f"constant.{len(tensors)}"
            while key in tensors or key == "__metadata__":
                key += "_"
            tensors[key] = container.stored_form(recorded_array(plan, arrays, value))
            inputs[position] = inputs[position]._replace(name=key)
    program = store_kernels(dataclasses.replace(program, inputs=tuple(inputs)))
    description = {
        "name": plan.interface.name,
        "devices": list(map(str, program.devices)),
        "program": encode(program),
        "checksums": {key: _checksum(x) for key, x in tensors.items()},
        "buckets": options.buckets.chosen if options.buckets else False,
        "check_indices": bool(options.check_indices),
        "forms": plan.interface.forms and list(map(encode_form, plan.interface.forms)),
    }
    text = json.dumps(description, separators=(",", ":"), allow_nan=False)
    decode(json.loads(text)["program"], lambda device: device)  # never replace a file by a bad one
    container.write(path, 2, {"model": text, "checksum": str(zlib.crc32(text.encode()))}, tensors)


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def describe(contents: Contents, devices: Sequence[DeviceRef] = ()) -> Saved:
    """Reads and verifies all but the weights. The file's devices become any given that fit."""
    with damage_in(contents.path):
        text = contents.metadata["model"]
        if str(zlib.crc32(text.encode())) != contents.metadata["checksum"]:
            raise _altered(contents, "its program")
        data = json.loads(text)
        program = decode(data["program"], _placing(data["devices"], devices))
        verify(program)
        program = retired.upgrade(program)
        interface = Interface.of(typed(str, data["name"]), program)
        check_solvable(interface.input_types)
        if forms := data["forms"]:
            counts = len(interface.input_types), len(interface.output_types)
            pairs = zip(forms, counts, strict=True)
            interface = interface._replace(forms=tuple(decode_form(*pair) for pair in pairs))
        keys = {value: name for value, kind, name in program.inputs if kind in _ARRAYS}
        for value, key in keys.items():
            contents.array(key, value.dtype, value.shape)
        checksums = {key: typed(int, data["checksums"][key]) for key in keys.values()}
        names = names_in(dims_in(program))
        buckets = data["buckets"] and {k: x for k, x in data["buckets"].items() if k in names}
        Buckets(buckets, names)
        return Saved(
            interface, program, keys, checksums, buckets, typed(bool, data["check_indices"])
        )


def _placing(named: Json, devices: Sequence[DeviceRef]) -> Place:
    saved = list(map(read_device, named))
    places = devices[:1] if len(saved) == 1 else sorted(devices, key=lambda d: d.device_type)
    moves = len(places) == len(saved) and set(places) != set(saved)
    return dict(zip(saved, places if moves else saved, strict=True)).__getitem__


def read_arrays(contents: Contents, saved: Saved) -> dict[Value, np.ndarray]:
    """Returns the weights, still mapped, once they and the kernels have been found sound."""
    for key, checksum in saved.checksums.items():
        if _checksum(contents.tensors[key]) != checksum:
            raise _altered(contents, f"the weight {key!r}")
    with damage_in(contents.path):
        check_exports(saved.program, contents.path)
    return {x: contents.array(key, x.dtype, x.shape) for x, key in saved.keys.items()}


def _altered(contents: Contents, part: str) -> ModelFileError:
    return ModelFileError(
        f"{contents.path} is damaged: {part} does not match its checksum.\nCopy it again."
    )
