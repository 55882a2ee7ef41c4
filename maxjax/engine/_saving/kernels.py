"""A custom kernel or a JAX function, stored as JAX's export, so that a file needs no source."""

import base64
import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.errors import InconclusiveDimensionOperation
from jax.export import Exported

from maxjax._ir.building import Builder, rewrite
from maxjax._ir.decoding import read_size
from maxjax._ir.program import Input, Kind, Node, Program, Value
from maxjax._ir.tracing import trace
from maxjax._kit.checks import Check, Report, absorb, collecting, none_failed
from maxjax._kit.constraints import Assumptions, Constraint
from maxjax._kit.op import Op, Spec, variant
from maxjax._kit.padding import bucket_shape
from maxjax._kit.records import record
from maxjax._kit.roles import Exacts, Sizes
from maxjax._kit.signature import MapsSizes, dims_in, map_sizes
from maxjax._kit.traits import Parallel
from maxjax._types.dim import Dim, Length, evaluate, names_in
from maxjax.engine._saving.container import ModelFileError
from maxjax.engine._saving.exporting import (
    UnreadableExport,
    check_class,
    check_name,
    deserialize,
    export_under,
    with_assumptions,
)
from maxjax.errors import CompileError, MaxjaxError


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

    def exported(self) -> Exported:
        return _deserialized(self.program, self.jax)

    def call(self, *arguments: Array) -> list[Array]:
        """Returns the program's results, and makes its checks those of the run."""
        results = list(self.exported().call(*arguments))
        if self.checks:
            checks = tuple(Check(check_class(error), *rest) for error, *rest in self.checks)
            absorb(Report(results.pop(), checks))
        return results

    def __str__(self) -> str:
        return f"<exported by JAX {self.jax}>"


def store_kernels(program: Program) -> Program:
    """Replaces each op that a file cannot name by its export."""
    export = functools.cache(_export)  # for this file alone
    demands = functools.cache(lambda: _demands(program))

    def rule(builder: Builder, node: Node) -> Sequence[Value] | None:
        if node.op.id:
            return None
        try:
            kernel = export(_numbered(node), ())
        except CompileError:  # it may rely on what other ops ask of a size, such as `n >= 3`
            known = {*node.names, *names_in(dims_in(program.inputs))}
            usable = (x for x in demands() if known.issuperset(names_in([x.left, x.right])))
            kernel = export(_numbered(node), tuple(usable))
        updates, sizes = node.op.updates, tuple(map(Dim, kernel.names))
        statics = updates, len(node.inputs) - updates, sizes, kernel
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


def _alone(node: Node) -> Program:
    return Program(tuple(Input(x, Kind.ARGUMENT) for x in node.values), (node,), node.outputs)


def _demands(program: Program) -> list[Constraint]:
    """Returns what the ops that a file can name need of the sizes. An op's branches may not run."""
    nodes = [x for x in program.nodes if x.op.id and not (x.programs or x.op.spans_devices)]

    def attempt(assumptions: Assumptions) -> list[Constraint]:
        for node in dict.fromkeys(map(_numbered, nodes)):
            sized = map_sizes(_alone(node), lambda dim: evaluate(dim, assumptions.dims))
            types = [jax.ShapeDtypeStruct(x.value.shape, x.value.dtype) for x in sized.inputs]
            with (
                jax.enable_x64(True),
                contextlib.suppress(MaxjaxError, InconclusiveDimensionOperation),
            ):
                jax.eval_shape(functools.partial(trace, sized), types)
        return assumptions.constraints

    sizes = [size for node in nodes for x in node.outputs for size in x.shape]
    return with_assumptions(names_in(dims_in(program)), sizes, attempt)


def _export(node: Node, given: tuple[Constraint, ...]) -> Kernel:
    program = _alone(node)
    names = names_in([*map(Dim, node.names), *(side for x in given for side in (x.left, x.right))])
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
            tuple(names),
            tuple(
                (str(left), relation, str(right))
                for left, relation, right in assumptions.constraints
            ),
            tuple(
                (check_name(c.error), c.op, assumptions.stand_ins.reworded(c.message, "{%s}"))
                for c in checks
            ),
            tuple((x.shape, x.dtype) for x in node.outputs),
            tuple(map(Dim, names_in(dims_in(node.op.axes.exact_parts(arguments))))),
        )

    sizes = [size for x in (*node.inputs, *node.outputs) for size in x.shape]
    slacks = [x.right - x.left for x in given]
    slacks += [x.left - x.right for x in given if x.relation == "=="]
    return with_assumptions(names, [*sizes, *slacks], attempt)


@functools.lru_cache(maxsize=64)
def _deserialized(program: str, written_by: str) -> Exported:
    return deserialize(base64.b64decode(program), written_by)


def check_exports(program: Program, path: Path) -> None:
    """Refuses a file with an export that this JAX cannot read."""
    statics = (static for node in program.walk() for static in node.statics)
    try:
        for kernel in (static for static in statics if isinstance(static, Kernel)):
            kernel.exported()
    except UnreadableExport as error:
        raise ModelFileError(f"{path} {error}") from error


def stored_types(buffers: object, values: object, sizes: Sizes, kernel: Kernel) -> list[Spec]:
    if not names_in(sizes):
        for left, relation, right in kernel.constraints:
            constraint = Constraint(Dim(read_size(left)), relation, Dim(read_size(right)))
            constraint.check(dict(zip(kernel.names, bucket_shape(sizes), strict=True)))  # type: ignore[arg-type]
    return [Spec(*result) for result in kernel.results]


def _run_stored(buffers: Exacts, values: Exacts, sizes: Sizes, kernel: Kernel) -> list[Array]:
    types, ok = stored_types(buffers, values, sizes, kernel), none_failed()
    markers = (jnp.zeros((size, 0), bool) for size in sizes)
    results = kernel.call(*buffers, *values, *markers)
    if ok is not None and buffers:  # nothing is written once a check of the run has failed
        results[: len(buffers)] = lax.cond(ok, lambda: results[: len(buffers)], lambda: buffers)
    return results[: len(types)]


_STORED = Op(
    _run_stored,
    "kernel",
    stored_types,
    Parallel(exact=lambda kernel, **_: kernel.exact),
    id="kernel",
)
