"""Reads a program from JSON that anyone may have written. It makes data, and runs nothing."""

import ast
import enum
import math
import re
import sys
from collections.abc import Callable
from typing import TypeVar

from maxjax._ir.encoding import Json
from maxjax._ir.program import Input, Kind, Literal, Node, Program, SizeOperand, Use, Value
from maxjax._kit.op import ops_by_id, variant
from maxjax._kit.records import records
from maxjax._kit.shapes import as_size
from maxjax._kit.signature import signature_of
from maxjax._types.device import DeviceRef
from maxjax._types.dim import Length, SymbolicDim, parse_dim
from maxjax.dtype import DType
from maxjax.errors import CompileError

_T = TypeVar("_T")

DEEPEST = 32  # of programs within programs, and of arguments within arguments
_LONGEST_SIZE = 4000  # characters

Place = Callable[[DeviceRef], DeviceRef]


def decode(data: Json, place: Place, depth: int = 0) -> Program:
    """Returns a program that is yet to be verified, with each device replaced by its `place`."""
    return _Reader(place).program(data, depth)


def typed(kind: type[_T], x: object) -> _T:
    if type(x) is not kind:
        raise CompileError(f"{str(x)[:60]} stands where a {kind.__name__} belongs")
    return x


def read_size(size: Json) -> Length:
    if not isinstance(size, str):
        return as_size(typed(int, size))
    try:
        # A stored size has its products multiplied out, so reading one cannot take long.
        is_plain = len(size) <= _LONGEST_SIZE and _is_sum(
            ast.parse(_as_python(size), mode="eval").body
        )
    except SyntaxError:
        is_plain = False
    if not is_plain or set(re.findall(r"(\w+)\s*\(", size)) - {"min"}:
        raise CompileError(f"the size {size[:60]!r} is not a sum of products and quotients")
    return as_size(parse_dim(size))


def _as_python(size: str) -> str:
    return "".join("x" if character.isalpha() else character for character in size)


def _is_sum(node: ast.expr, may_add: bool = True) -> bool:
    match node:
        case ast.BinOp(left, ast.Add() | ast.Sub(), right):
            return may_add and _is_sum(left) and _is_sum(right)
        case ast.BinOp(left, ast.Mult() | ast.FloorDiv() as op, right):
            return all(_is_sum(side, isinstance(op, ast.FloorDiv)) for side in (left, right))
        case ast.Call(ast.Name(), [left, right], []):
            return _is_sum(left) and _is_sum(right)
        case ast.UnaryOp(ast.USub(), operand):
            return _is_sum(operand, may_add)
    return isinstance(node, ast.Name) or (
        isinstance(node, ast.Constant) and type(node.value) is int
    )


def read_device(text: Json) -> DeviceRef:
    kind, _, number = typed(str, text).partition(":")
    return DeviceRef(kind, int(number))


class _Reader:
    def __init__(self, place: Place) -> None:
        self._place = place
        self._values: dict[int, Value] = {}

    def program(self, data: Json, depth: int) -> Program:
        inputs = [
            Input(self._define(x), Kind(x["kind"]), typed(str, x["name"])) for x in data["inputs"]
        ]
        nodes = [self._node(node, depth) for node in data["nodes"]]
        return Program(
            tuple(inputs),
            tuple(nodes),
            tuple(map(self._use, data["outputs"])),
            tuple((self._use(first), self._use(last)) for first, last in data["stores"]),
            tuple((SymbolicDim(name).name, self._use(x)) for name, x in data["counts"].items()),
        )

    def _define(self, data: Json) -> Value:
        shape = tuple(map(read_size, typed(list, data["shape"])))
        if any(isinstance(size, int) and size < 0 for size in shape):
            raise CompileError(f"the shape {list(shape)} has a negative size")
        dtype, device = DType[data["dtype"]].dtype, self._place(read_device(data["device"]))
        self._values[data["id"]] = value = Value(typed(int, data["id"]), shape, dtype, device)
        return value

    def _use(self, number: Json) -> Value:
        if number not in self._values:
            raise CompileError(f"the value {number} is used before it is defined")
        return self._values[number]

    def _node(self, data: Json, depth: int) -> Node:
        if (op := ops_by_id.get(data["op"])) is None:
            raise CompileError(f"it has the op {data['op']!r}, which this maxjax does not know")
        arguments = {name: self._argument(x, depth + 1) for name, x in data["arguments"].items()}
        statics, operands = signature_of(op.function).split((), arguments)
        inputs = tuple(x for x in operands if isinstance(x, Use))
        outputs = tuple(map(self._define, data["outputs"]))
        updates = typed(int, data.get("updates", op.updates))
        if len(inputs) < len(operands) or not outputs or updates not in (op.updates, statics[0]):
            raise CompileError(f"a call of {op.name} has the wrong operands or results")
        node = Node(op, statics, inputs, outputs, "a saved model")
        has_effect = op.has_effect or any(x.op.has_effect for p in node.programs for x in p.nodes)
        op = variant(op, updates, has_effect, typed(str, data.get("name", op.name)))
        return Node(op, statics, inputs, outputs, node.origin)

    def _argument(self, data: Json, depth: int) -> object:
        if depth > DEEPEST:
            raise CompileError(f"it is nested more than {DEEPEST} deep")
        if isinstance(data, list):
            return tuple(self._argument(item, depth + 1) for item in data)
        if not isinstance(data, dict):
            return sys.intern(data) if isinstance(data, str) else data
        ((tag, content),) = data.items()
        match tag, content:
            case "value", number:
                return self._use(number)
            case "literal", [name, list(shape), str(digits)]:
                literal = Literal(
                    bytes.fromhex(digits), tuple(typed(int, n) for n in shape), DType[name].dtype
                )
                if (
                    min(literal.shape, default=0) >= 0
                    and len(literal.data) == math.prod(shape) * literal.dtype.itemsize
                ):
                    return literal
            case "sizes", list(sizes):
                return SizeOperand(tuple(map(read_size, sizes)), (len(sizes),))
            case "sizes", size:
                return SizeOperand((read_size(size),), ())
            case "size", size:
                return read_size(size)
            case "float", "inf" | "-inf" | "nan":
                return math.nan if content == "nan" else float(content)
            case "dtype", str(name):
                return DType[name].dtype
            case "device", text:
                return self._place(read_device(text))
            case "program", dict():
                return decode(content, self._place, depth)
            case "member", [name, member] if issubclass(kind := records[name], enum.Enum):
                return kind[member]
            case "record", [name, dict(fields)] if not issubclass(records[name], enum.Enum):
                made = records[name](**{k: self._argument(x, depth + 1) for k, x in fields.items()})
                if getattr(made, "is_well_formed", True):
                    return made
        raise CompileError(f"the argument {str(data)[:60]} means nothing")
