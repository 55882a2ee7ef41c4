"""A program as text, one node to a line."""

import enum

from maxjax._ir.program import Kind, Node, Program, SizeOperand, Use, Value
from maxjax._kit.shapes import show

_MOST_VALUES = 8


def listing(program: Program, name: str, *, is_finished: bool = True) -> str:
    labels: dict[Value, str] = {}
    given = [x for x in program.inputs if x.kind in (Kind.ARGUMENT, Kind.BUFFER, Kind.CAPTURED)]
    home = given[0].value.device if given else None

    def declare(value: Value, prefix: str = "", placed: bool = False) -> str:
        labels[value] = f"%{len(labels)}"
        place = f" on {value.device}" if placed or value.device != home else ""
        return f"{labels[value]}: {prefix}{value.dtype}{show(value.shape)}{place}"

    def operand(x: Use) -> str:
        if isinstance(x, Value):
            return labels[x]
        if isinstance(x, SizeOperand):
            return _option(x.sizes if x.shape else x.sizes[0])
        array = x.evaluate()
        is_short = array.size <= _MOST_VALUES
        return (
            str(array.tolist() if x.shape else array) if is_short else f"{x.dtype}{show(x.shape)}"
        )

    def call(node: Node) -> str:
        options = {key: x for key, x in node.attrs.items() if x is not None}
        named = [f"{key}={_option(x)}" for key, x in options.items() if type(x) is not Program]
        nested = [listing(x, key) for key, x in options.items() if type(x) is Program]
        text = f"{node.op.name}({', '.join([*map(operand, node.inputs), *named])})"
        return "\n".join([text, *nested]).replace("\n", "\n    ")

    parameters = [declare(x.value, "buffer " * (x.kind is Kind.BUFFER), placed=True) for x in given]
    lines = [
        f"{declare(x.value)} = {x.kind.value}" + (f"({x.name!r})" if x.name else "")
        for x in program.inputs
        if x.value not in labels
    ]
    counts = {value: dim for dim, value in program.counts}
    for node in program.nodes:
        text = call(node)
        lines.append(f"{', '.join(map(declare, node.outputs))} = {text}")
        lines += [f"dim {counts[x]} = {labels[x]}" for x in node.outputs if x in counts]
    if is_finished:
        lines.append(f"return {', '.join(labels[value] for value in program.outputs)}".rstrip())
    return "\n  ".join([f"graph {name}({', '.join(parameters)}):", *lines])


def _option(value: object) -> str:
    if type(value) is tuple:
        return show(map(_option, value))
    if isinstance(value, enum.Enum):
        return value.name
    return repr(value) if isinstance(value, str) else str(value)
