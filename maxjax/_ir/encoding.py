"""A program as JSON, which `decoding.py` reads. docs/saved-models.md specifies it."""

import dataclasses
import enum
import math
from typing import Any, TypeAlias

import numpy as np

from maxjax._ir.program import Literal, Node, Program, SizeOperand, Value
from maxjax._kit.op import ops_by_id
from maxjax._kit.records import records
from maxjax._kit.shapes import as_size
from maxjax._types.device import DeviceRef
from maxjax._types.dim import Dim, Length
from maxjax.dtype import DType
from maxjax.errors import CompileError

Json: TypeAlias = Any


def encode(program: Program) -> Json:
    return {
        "inputs": [
            {**_value(value), "kind": kind.value, "name": name}
            for value, kind, name in program.inputs
        ],
        "nodes": list(map(_node, program.nodes)),
        "outputs": [value.id for value in program.outputs],
        "stores": [[first.id, last.id] for first, last in program.stores],
        "counts": {name: value.id for name, value in program.counts},
    }


def _size(size: Length) -> int | str:
    return size if isinstance(size := as_size(size), int) else str(size)


def _value(value: Value) -> Json:
    shape, dtype = list(map(_size, value.shape)), DType(value.dtype).name
    return {"id": value.id, "dtype": dtype, "shape": shape, "device": str(value.device)}


def _node(node: Node) -> Json:
    arguments = node.arguments
    encoded = {
        "op": node.op.id,
        "arguments": {name: _argument(x) for name, x in arguments.items()},
        "outputs": list(map(_value, node.outputs)),
    }
    defined = ops_by_id[node.op.id]
    changes = {key: getattr(node.op, key) for key in ("name", "updates")}
    return encoded | {key: x for key, x in changes.items() if x != getattr(defined, key)}


def _argument(x: object) -> Json:
    if type(x).__name__ in records and isinstance(x, records[type(x).__name__]):
        if isinstance(x, enum.Enum):
            return {"member": [type(x).__name__, x._name_]}
        return {
            "record": [type(x).__name__, {k: _argument(getattr(x, k)) for k in fields_of(type(x))}]
        }
    match x:
        case None | bool() | int() | str():
            return x
        case float():
            return x if math.isfinite(x) else {"float": str(x)}
        case Value():
            return {"value": x.id}
        case Literal():
            return {"literal": [DType(x.dtype).name, x.shape, x.data.hex()]}
        case SizeOperand():
            return {"sizes": list(map(_size, x.sizes)) if x.shape else _size(x.sizes[0])}
        case tuple() if type(x) is tuple:
            return list(map(_argument, x))
        case Dim():
            return {"size": _size(x)}
        case np.dtype() | DType():
            return {"dtype": DType(x).name}
        case DeviceRef():
            return {"device": str(x)}
        case Program():
            return {"program": encode(x)}
    raise CompileError(f"the graph cannot be saved: an op has the argument {x!r}.")


def fields_of(cls: Any) -> list[str]:
    is_dataclass = dataclasses.is_dataclass(cls)
    return [field.name for field in dataclasses.fields(cls)] if is_dataclass else list(cls._fields)
