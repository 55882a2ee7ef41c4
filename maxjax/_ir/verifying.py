"""Checks that a program is well formed."""

from collections.abc import Iterable

from maxjax._ir.building import result_types
from maxjax._ir.program import Kind, Program, Value
from maxjax._kit.signature import dims_in
from maxjax._types.dim import names_in
from maxjax.errors import CompileError


def verify(program: Program, outer_names: Iterable[str] = ()) -> None:
    """Refuses a value that is defined twice, used too early or of the wrong type, and a dim that
    nothing gives a size.
    """
    defined: dict[int, Value] = {}
    names = {*outer_names, *names_in(dims_in(program.inputs))}
    counts = {value: name for name, value in program.counts}

    def define(values: Iterable[Value]) -> None:
        for value in values:
            _require(value.id not in defined, f"value {value.id} is defined twice")
            defined[value.id] = value
            names.update([counts[value]] if value in counts else [])

    def use(values: Iterable[Value], user: str) -> None:
        for value in values:
            _require(defined.get(value.id) == value, f"{user} uses the undefined value {value.id}")

    define(input.value for input in program.inputs)
    for number, node in enumerate(program.nodes):
        user = f"node {number} ({node.op.name})"
        use(node.values, user)
        _require(names.issuperset(node.names), f"{user} uses a dim that has no size")
        for nested in node.programs:
            verify(nested, names)
            _require(len(nested.inputs) <= len(node.inputs), f"{user} has too few operands")
        types = result_types(node.op, node.statics, node.inputs, node.device)
        is_typed = [x[:2] for x in types] == [x.type[:2] for x in node.outputs]
        _require(is_typed, f"{user} has results of other types than its op gives")
        updated = zip(node.inputs[: node.op.updates], node.outputs, strict=False)
        is_stored = [isinstance(x, Value) and x.type == y.type for x, y in updated]
        _require(is_stored.count(True) == node.op.updates, f"{user} stores into nothing")
        devices = {x.device for x in (*node.values, *node.outputs)}
        _require(node.op.spans_devices or len(devices) == 1, f"{user} spans devices")
        define(node.outputs)
    use([*program.outputs, *(x for pair in program.stores for x in pair), *counts], "the end")
    states = program.values_of(Kind.BUFFER, Kind.RANDOM_STATE)
    for first, last in program.stores:
        _require(first in states and first.type == last.type, f"value {first.id} is no buffer")
    for value in counts:
        is_count = value.dtype.kind in "iu" and all(size == 1 for size in value.shape)
        _require(is_count, f"value {value.id} is no count")


def _require(ok: bool, problem: str) -> None:
    if not ok:
        raise CompileError(f"the program is malformed: {problem}.")
