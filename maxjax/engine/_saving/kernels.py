"""A custom kernel or a JAX function, stored as JAX's export, so that a file needs no source."""

import base64
import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._ir.building import Builder, rewrite
from maxjax._ir.decoding import read_size
from maxjax._ir.program import Input, Kind, Node, Program, Value
from maxjax._ir.tracing import trace
from maxjax._kit.checks import Check, Report, absorb, collecting, none_failed
from maxjax._kit.op import Op, Spec, variant
from maxjax._kit.padding import rooms
from maxjax._kit.records import record
from maxjax._kit.roles import Exacts, Sizes
from maxjax._kit.signature import MapsSizes, dims_in, map_sizes
from maxjax._kit.traits import Parallel
from maxjax._types.dim import Dim, Length, evaluate, names_in
from maxjax.engine._saving.constraints import Assumptions, Constraint
from maxjax.engine._saving.exporting import (
    check_class,
    check_name,
    deserialize,
    export_under,
    with_assumptions,
)


@record
@dataclass(frozen=True)
class Kernel:
    """An exported program. It takes the operands, and then an empty `[size, 0]` for each name.

    Attributes:
        program: In base 64. After its results it gives the status of its `checks`, if it has any.
        names: The named dims, as its constraints and messages spell them.
        results: The shape and dtype of each.
        exact: The dims that must not be padded.
    """

    program: str = dataclasses.field(repr=False)
    jax: str
    names: tuple[str, ...]
    constraints: tuple[tuple[str, str, str], ...]
    checks: tuple[tuple[str, str, str], ...]
    results: tuple[tuple[tuple[Length, ...], np.dtype], ...]
    exact: tuple[Length, ...]

    def map_sizes(self, convert: MapsSizes) -> "Kernel":
        return dataclasses.replace(self, results=convert(self.results), exact=convert(self.exact))

    def __str__(self) -> str:
        return f"<exported by JAX {self.jax}>"


def store_kernels(program: Program) -> Program:
    """Replaces each op that a file cannot name by its export."""
    export = functools.cache(_export)  # for this file alone: a closure may differ by the next

    def rule(builder: Builder, node: Node) -> Sequence[Value] | None:
        if node.op.id:
            return None
        updates, sizes = node.op.updates, tuple(map(Dim, node.names))
        statics = updates, len(node.inputs) - updates, sizes, export(_numbered(node))
        op = variant(_STORED, updates, False, node.op.name)
        return builder.keep(dataclasses.replace(node, op=op, statics=statics))

    return rewrite(program, rule)


def _numbered(node: Node) -> Node:
    """Makes each operand a value, numbered so that equal calls are equal nodes."""
    types = enumerate((*node.inputs, *node.outputs))
    values = tuple(Value(number, x.shape, x.dtype, node.device) for number, x in types)
    return dataclasses.replace(
        node, inputs=values[: len(node.inputs)], outputs=values[len(node.inputs) :]
    )


def _export(node: Node) -> Kernel:
    program = Program(tuple(Input(x, Kind.ARGUMENT) for x in node.values), (node,), node.outputs)
    arguments = node.arguments

    def attempt(assumptions: Assumptions) -> Kernel:
        sized = map_sizes(program, lambda dim: evaluate(dim, assumptions.dims))
        checks: list[Check] = []

        def kernel(*arrays: Array) -> list[object]:
            with collecting() as found:
                results = trace(sized, arrays[: len(node.inputs)])
            checks[:] = found.checks
            return [*results, *([found.status()] if checks else [])]

        types = [jax.ShapeDtypeStruct(x.value.shape, x.value.dtype) for x in sized.inputs]
        types += [jax.ShapeDtypeStruct((size, 0), bool) for size in assumptions.dims.values()]
        return Kernel(
            base64.b64encode(export_under(kernel, types).serialize()).decode(),
            jax.__version__,
            tuple(node.names),
            tuple(
                (str(left), relation, str(right))
                for left, relation, right in assumptions.constraints
            ),
            tuple(
                (check_name(c.error), c.op, assumptions.reworded(c.message, "{%s}")) for c in checks
            ),
            tuple((x.shape, x.dtype) for x in node.outputs),
            tuple(map(Dim, names_in(dims_in(node.op.axes.exact_parts(arguments))))),
        )

    sizes = [size for x in (*node.inputs, *node.outputs) for size in x.shape]
    return with_assumptions(node.names, sizes, attempt)


@functools.lru_cache(maxsize=64)
def exported(program: str, written_by: str) -> jax.export.Exported:
    return deserialize(base64.b64decode(program), written_by)


def _stored_rule(buffers: object, values: object, sizes: Sizes, kernel: Kernel) -> list[Spec]:
    if not names_in(sizes):
        for left, relation, right in kernel.constraints:
            constraint = Constraint(Dim(read_size(left)), relation, Dim(read_size(right)))
            constraint.check(dict(zip(kernel.names, rooms(sizes), strict=True)))  # type: ignore[arg-type]
    return [Spec(*result) for result in kernel.results]


def _run_stored(buffers: Exacts, values: Exacts, sizes: Sizes, kernel: Kernel) -> list[Array]:
    types, ok = _stored_rule(buffers, values, sizes, kernel), none_failed()
    markers = (jnp.zeros((size, 0), bool) for size in sizes)
    results = exported(kernel.program, kernel.jax).call(*buffers, *values, *markers)
    if kernel.checks:
        checks = tuple(Check(check_class(error), *rest) for error, *rest in kernel.checks)
        absorb(Report(results[-1], checks))
    if ok is not None and buffers:  # nothing is written once a check of the run has failed
        results[: len(buffers)] = lax.cond(ok, lambda: results[: len(buffers)], lambda: buffers)
    return results[: len(types)]


_STORED = Op(
    _run_stored,
    "kernel",
    _stored_rule,
    Parallel(exact=lambda kernel, **_: kernel.exact),
    id="kernel",
)
