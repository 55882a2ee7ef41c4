"""Each pass, from a printed program to a printed program. Nothing is compiled."""

import dataclasses
import textwrap

import numpy as np
import pytest

from maxjax import BufferType, DeviceRef, DType, Graph, TensorType
from maxjax import functional as F
from maxjax._graph.graph import frozen
from maxjax._ir.printing import listing
from maxjax._ir.program import Kind, Program
from maxjax._ir.tracing import find_twins
from maxjax._ir.verifying import verify
from maxjax._passes.cutting import Count, cut
from maxjax._passes.folding import fold_constants, fold_moves
from maxjax._passes.outputs import copy_outputs
from maxjax._passes.padding import pad
from maxjax._passes.pruning import prune
from maxjax.errors import CompileError
from maxjax.graph import ops
from tests.support import counting_compiles

pytestmark = pytest.mark.bulk

CPU, OTHER = DeviceRef.CPU(), DeviceRef.CPU(1)


@pytest.fixture(autouse=True)
def _nothing_compiles():
    with counting_compiles() as compiles:
        yield
    assert compiles == []


def floats(*shape):
    return TensorType(DType.float32, shape, CPU)


def weight(name, *shape):
    return ops.constant_external(name, floats(*shape))


def program_of(forward, *types):
    return frozen(Graph("g", forward, types)).program


def assert_prints(program, text):
    verify(program)
    assert listing(program, "g") == textwrap.dedent(text).strip()


def test_prune_keeps_results_stores_and_prints():
    def forward(x, buffer):
        F.exp(x) + weight("unused", 2)
        buffer[...] = x * 2
        ops.print(-x, "x")
        return F.relu(x)

    assert_prints(
        prune(program_of(forward, floats(2), BufferType(DType.float32, [2], CPU))),
        """
        graph g(%0: float32[2] on cpu:0, %1: buffer float32[2] on cpu:0):
          %2: float32[2] = mul(%0, 2.0)
          %3: float32[2] = buffer_store_slice(%1, %2, window=[2] from [0], broadcast=True)
          %4: float32[2] = negate(%0)
          %5: bool[0] = print(%4, label='x')
          %6: float32[2] = relu(%0)
          return %6
        """,
    )


def test_prune_keeps_the_count_behind_a_size_that_is_used():
    def forward(x):
        F.nonzero(x, "unused")
        return F.ones([F.nonzero(x, "hits").shape[0]], device=CPU)

    pruned = prune(program_of(forward, floats("n")))
    verify(pruned)
    assert [name for name, _ in pruned.counts] == ["hits"]
    assert [node.op.name for node in pruned.nodes] == ["nonzero", "full"]


def test_fold_constants_hands_over_the_work_on_weights():
    program = program_of(lambda x: x @ (weight("w", 256, 256) * 2).T, floats("n", 256))
    parts = []
    assert_prints(
        fold_constants(program, lambda part: parts.append(part) or True),
        """
        graph g(%0: float32[n, 256] on cpu:0):
          %1: float32[256, 256] = constant
          %2: float32[256, 256] = transpose(%1, axis_1=-1, axis_2=-2)
          %3: float32[n, 256] = matmul(%0, %2)
          return %3
        """,
    )
    assert_prints(
        *parts,
        """
        graph g():
          %0: float32[256, 256] on cpu:0 = weight('w')
          %1: float32[256, 256] on cpu:0 = mul(%0, 2.0)
          return %1
        """,
    )
    assert fold_constants(program, lambda part: False) == program


def test_fold_moves_takes_weights_to_their_devices():
    program = program_of(lambda x: x.to(OTHER) + weight("w", 2).to(OTHER), floats(2))
    assert_prints(
        fold_moves(program, lambda part: True),
        """
        graph g(%0: float32[2] on cpu:0):
          %1: float32[2] on cpu:1 = constant
          %2: float32[2] on cpu:1 = transfer_to(%0, target=cpu:1)
          %3: float32[2] on cpu:1 = add(%2, %1)
          return %3
        """,
    )


def test_copy_outputs_separates_them():
    assert_prints(
        copy_outputs(program_of(lambda x: [x, x], floats(2))),
        """
        graph g(%0: float32[2] on cpu:0):
          %1: float32[2] = copy(%0)
          %2: float32[2] = copy(%0)
          return %1, %2
        """,
    )


def test_cut_breaks_only_at_counts_and_between_devices():
    first, count, second, transfer, last = cut(
        program_of(lambda x: -F.nonzero(x > 0, "hits").to(OTHER), floats("n"))
    )
    assert_prints(
        first,
        """
        graph g(%0: float32[n] on cpu:0):
          %1: bool[n] = greater(%0, 0.0)
          %2: int64[] = nonzero(%1)
          return %1, %2
        """,
    )
    assert count == Count("hits", first.outputs[1])
    assert (
        listing(second, "g").splitlines()[1] == "  %1: int64[hits, 1] = nonzero(%0, out_dim=hits)"
    )
    assert transfer.attrs == {"target": OTHER}
    assert_prints(
        last,
        """
        graph g(%0: int64[hits, 1] on cpu:1):
          %1: int64[hits, 1] = negate(%0)
          return %1
        """,
    )


def test_cut_donates_a_buffer_that_is_stored_into():
    def forward(x, buffer):
        buffer[...] = x

    (part,) = cut(program_of(forward, floats(2), BufferType(DType.float32, [2], CPU)))
    assert [input.kind for input in part.inputs] == [Kind.BUFFER, Kind.ARGUMENT]


def test_programs_compare_by_structure_and_not_by_line():
    first = program_of(lambda x: F.cond(x > 0, [x.type], lambda: x * 2, lambda: -x), floats())
    again = program_of(lambda x: F.cond(x > 0, [x.type], lambda: x * 2, lambda: -x), floats())
    other = program_of(lambda x: F.cond(x > 0, [x.type], lambda: x * 3, lambda: -x), floats())
    assert first == again != other and hash(first) == hash(again)
    assert first.nodes[0].origin != again.nodes[0].origin


def test_verify_refuses_a_malformed_program():
    program = program_of(lambda x: F.relu(-x), floats("n"))
    negate, relu = program.nodes
    retyped = (relu.outputs[0]._replace(dtype=np.dtype("int8")),)
    for nodes, problem in [
        ((relu, negate), "uses the undefined value 1"),
        ((negate, negate, relu), "value 1 is defined twice"),
        ((negate, dataclasses.replace(relu, outputs=retyped)), "results of other types"),
    ]:
        with pytest.raises(CompileError, match=problem):
            verify(Program(program.inputs, nodes, program.outputs))


def test_padded_nodes_that_differ_only_in_a_literal_are_traced_once():
    """Each layer of a decoder names its part of the cache by a literal."""

    def forward(x):
        return [F.concat([x, np.float32(tail)]) for tail in ([1], [2], [3, 4])]

    assert find_twins(pad(program_of(forward, floats("n")), ["n"])) == (0, 0, None)
