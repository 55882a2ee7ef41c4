"""Lays weights out anew, once, for the products that read them faster so."""

from collections.abc import Sequence

from maxjax._ir.building import Builder, rewrite
from maxjax._ir.program import Input, Kind, Node, Program, Value
from maxjax._kit.repacking import RepackingOp
from maxjax._passes.folding import Precompute, fold


def repack_weights(program: Program, precompute: Precompute) -> Program:
    """Replaces each `RepackingOp` whose matrix is a weight on a CPU. A shared one stays shared."""
    repacked: dict[tuple[object, ...], tuple[Value, ...]] = {}

    def by_repacked(builder: Builder, node: Node) -> Sequence[Value] | None:
        if not isinstance(op := node.op, RepackingOp):
            return None
        (x, matrix), options = node.inputs, node.attrs.values()
        if not (isinstance(matrix, Value) and matrix.device.is_cpu()):
            return None
        source = builder.source(matrix)
        is_weight = isinstance(source, Input) and source.kind in (Kind.WEIGHT, Kind.CONSTANT)
        if not (is_weight and op.suits(x, matrix, *options)):
            return None
        if (key := (op.repack, matrix, *options)) not in repacked:
            repacked[key] = builder.call(op.repack, matrix, *options, origin=node.origin)
        return builder.call(op.repacked, x, repacked[key], *options, origin=node.origin)

    rewritten = rewrite(program, by_repacked)
    folded = fold(rewritten, [part for parts in repacked.values() for part in parts], precompute)
    return program if folded is rewritten else folded  # never repack in each run
