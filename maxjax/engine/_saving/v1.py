"""Reads format version 1: JAX's export of the whole model, and a description of its edges.

The export becomes the one node of a program, so such a model runs and is saved like any other.
"""

import base64
import itertools
import json

import jax
import numpy as np
from jax import Array, lax

from maxjax._ir.building import make_node
from maxjax._ir.decoding import read_size
from maxjax._ir.encoding import Json
from maxjax._ir.program import Input, Kind, Program, Value
from maxjax._kit.op import Op, variant
from maxjax._kit.packed import Packed, Stored
from maxjax._kit.roles import Exacts, Sizes
from maxjax._types.device import DeviceRef
from maxjax._types.dim import Dim, names_in
from maxjax.dtype import DType
from maxjax.engine._saving import container
from maxjax.engine._saving.kernels import Kernel, check_exports, stored_types


def read(
    contents: container.Contents, device: DeviceRef
) -> tuple[str, Program, dict[Value, np.ndarray]]:
    """Returns a file's name, its program on `device`, and its weights, which are still mapped."""
    with container.damage_in(contents.path):
        description = json.loads(contents.metadata["model"])
        program = _program(description, contents.tensors["program"].tobytes(), device)
        weights = {
            value: contents.array(name, value.dtype, value.shape)
            for value, kind, name in program.inputs
            if kind is Kind.CONSTANT
        }
        check_exports(program, contents.path)
        return description["name"], program, weights


def _program(description: Json, export: bytes, device: DeviceRef) -> Program:
    ids = itertools.count()

    def value(entry: Json) -> Value:
        shape = tuple(map(read_size, entry["shape"]))
        return Value(next(ids), shape, DType(entry["dtype"]).dtype, device)

    given = description["inputs"]
    inputs = [Input(value(x), Kind.BUFFER if x["buffer"] else Kind.ARGUMENT) for x in given]
    inputs += [
        Input(value(x), Kind.CONSTANT, f"weight.{i}") for i, x in enumerate(description["weights"])
    ]
    if description["draws"]:
        inputs.append(Input(value({"shape": [2], "dtype": "uint32"}), Kind.RANDOM_STATE))
    written = tuple(position for position, x in enumerate(given) if x["written"])
    buffers = [inputs[position].value for position in written]
    others = [x.value for x in inputs if x.value not in buffers]
    states, outputs = [value(given[i]) for i in written], list(map(value, description["outputs"]))
    names = names_in(size for x in inputs for size in x.value.shape)
    kernel = Kernel(
        base64.b64encode(export).decode(),
        description["jax"],
        tuple(names),
        tuple(map(tuple, description["constraints"])),
        tuple((x["error"], x["op"], x["message"]) for x in description["checks"]),
        tuple((x.shape, x.dtype) for x in (*states, *outputs)),
        exact=(),
    )
    op = variant(_WHOLE_MODEL, len(written), False, _WHOLE_MODEL.name)
    arguments = buffers, others, list(map(Dim, names)), kernel, written
    node = make_node(op, arguments, (*states, *outputs), "a saved model")
    return Program(tuple(inputs), (node,), tuple(outputs), tuple(zip(buffers, states, strict=True)))


def _run_whole_model(
    buffers: Exacts, values: Exacts, sizes: Sizes, kernel: Kernel, written: tuple[int, ...]
) -> list[Stored]:
    """The export takes its inputs in the model's order, and gives the buffers after its outputs."""
    count = len(stored_types(buffers, values, sizes, kernel)) - len(buffers)
    arguments = list(values)
    for position, buffer in zip(written, buffers, strict=True):
        arguments.insert(position, buffer)
    results = kernel.call(*map(_as_bits, arguments, kernel.exported().in_avals))
    states = zip(results[count:], buffers, strict=True)
    return [*(x if x.dtype == y.dtype else Packed(x, y.dtype) for x, y in states), *results[:count]]


def _as_bits(value: Stored, like: jax.core.ShapedArray) -> Array:
    """The export takes a buffer of bfloat16 or float8 as integers, and other inputs as floats."""
    bits = value.bits if isinstance(value, Packed) else value
    return bits if bits.dtype == like.dtype else lax.bitcast_convert_type(bits, like.dtype)


_WHOLE_MODEL = Op(
    _run_whole_model,
    "the export of version 1",
    lambda *arguments: stored_types(*arguments[:-1]),
    takes_packed=True,
    id="version_1_export",
)
