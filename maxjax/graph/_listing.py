"""A graph as text, one node to a line."""

import enum
from collections.abc import Sequence
from typing import Any

from maxjax._dispatch.nodes import Node, SizeOperand, Symbol
from maxjax._kit.shapes import show
from maxjax._kit.signature import signature_of
from maxjax._types.tensor_type import BufferType, Type
from maxjax.graph._recorder import GraphRecorder

_MOST_VALUES = 8


def listing(
    name: str,
    inputs: Sequence[Symbol],
    input_types: Sequence[Type],
    recorder: GraphRecorder,
    outputs: Sequence[Symbol] | None,
) -> str:
    labels: dict[Symbol, str] = {}
    home = inputs[0].device if inputs else None

    def declare(symbol: Symbol, prefix: str = "", placed: bool = False) -> str:
        labels[symbol] = f"%{len(labels)}"
        place = f" on {symbol.device}" if placed or symbol.device != home else ""
        return f"{labels[symbol]}: {prefix}{symbol.dtype}{show(symbol.shape)}{place}"

    def operand(x: Any) -> str:
        if isinstance(x, Symbol):
            return labels[x]
        if isinstance(x, SizeOperand):
            return _option(x.sizes if x.shape else x.sizes[0])
        return (
            str(x.tolist() if x.ndim else x)
            if x.size <= _MOST_VALUES
            else f"{x.dtype}{show(x.shape)}"
        )

    def call(node: Node) -> str:
        options = signature_of(node.op.function).options(node.statics)
        named = [f"{key}={_option(value)}" for key, value in options.items() if value is not None]
        return f"{node.op.name}({', '.join([*map(operand, node.inputs), *named])})"

    parameters = [
        declare(symbol, "buffer " * isinstance(type, BufferType), placed=True)
        for symbol, type in zip(inputs, input_types, strict=True)
    ]
    lines = [f"{declare(symbol)} = weight({key!r})" for key, symbol in recorder.weights.items()]
    lines += [f"{declare(feed.symbol)} = {key}" for key, feed in recorder.feeds.items()]
    lines += [f"{declare(symbol)} = constant" for symbol in recorder.constants]
    counts = {s: key for key, s in recorder.bindings.items() if isinstance(s, Symbol)}
    returned = {id(symbol) for symbol in outputs or ()}
    for node in recorder.nodes:
        if node.outputs and id(node.outputs[0]) in returned:  # the copy that `output` makes
            labels[node.outputs[0]] = operand(node.inputs[0])
            continue
        text = call(node)
        lines.append(f"{', '.join(map(declare, node.outputs))} = {text}")
        lines += [f"dim {counts[s]} = {labels[s]}" for s in node.outputs if s in counts]
    if outputs is not None:
        lines.append(f"return {', '.join(labels[symbol] for symbol in outputs)}".rstrip())
    return "\n  ".join([f"graph {name}({', '.join(parameters)}):", *lines])


def _option(value: Any) -> str:
    if type(value) is tuple:
        return show(map(_option, value))
    if isinstance(value, enum.Enum):
        return value.name
    return repr(value) if isinstance(value, str) else str(value)
