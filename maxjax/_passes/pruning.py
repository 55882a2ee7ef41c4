"""Drops the nodes and the weights that no output, store or print needs.

%1 = weight('w')
%2 = matmul(%0, %1)
%3 = relu(%0)                       %3 = relu(%0)
return %3                           return %3
"""

from maxjax._ir.program import Kind, Program


def prune(program: Program) -> Program:
    """Keeps the nodes that have an effect or that a result depends on, and the arrays they use."""
    counts = dict(program.counts)
    needed = {*program.outputs, *(last for _, last in program.stores)}
    needed.update(program.values_of(Kind.ARGUMENT, Kind.BUFFER, Kind.CAPTURED))
    nodes = []
    for node in reversed(program.nodes):
        if node.op.has_effect or not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(node.values)
            if counts:
                needed.update(counts[name] for name in node.names if name in counts)
    return Program(
        tuple(input for input in program.inputs if input.value in needed),
        tuple(reversed(nodes)),
        program.outputs,
        program.stores,
        tuple((name, value) for name, value in program.counts if value in needed),
    )
