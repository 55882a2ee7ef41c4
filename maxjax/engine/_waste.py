"""Estimates from shapes alone what a wide bucket costs a program whose kernels skip the padding.

The unit is XLA's time for one element of a padded array.
"""

import collections
import functools
import math
from collections.abc import Mapping

from maxjax._ir.program import Node, Program
from maxjax._kit.signature import dims_in
from maxjax._kit.traits import Sized
from maxjax._types.arrays import Shaped
from maxjax._types.dim import evaluate

_PRODUCTS_IN_A_UNIT = 200  # multiplications and additions, by a kernel
_UNKNOWN_COST = 16  # for each element of an op that is not rowwise, such as a sort or a user's
_MOST_SLOWDOWN = 1.25
# A run holds a few arrays at once, so this keeps it within 4 times an exact run's memory and 64 MB.
_ARRAYS_AT_ONCE, _MOST_GROWTH, _FREE_BYTES = 4, 4, 2**24

_Sizes = Mapping[str, int]


class Waste:
    def __init__(self, program: Program) -> None:
        nodes = [x for x in program.walk() if dims_in(x.outputs + x.inputs) and not x.programs]
        kinds = [(x.op, *(y.shape for y in (*x.inputs, *x.outputs))) for x in nodes]
        counts = collections.Counter(kinds)  # a model repeats its layers
        self._nodes = [
            (x, counts[kind]) for kind, x in dict(zip(kinds, nodes, strict=True)).items()
        ]
        self._inputs = [x.value for x in program.inputs if dims_in(x.value.shape)]
        self._edges = [*self._inputs, *(x for x in program.outputs if dims_in(x.shape))]
        self.may_be_small = any(node.op.skips_padding for node in nodes)

    def is_small(self, sizes: _Sizes, buckets: _Sizes) -> bool:
        """Whether a run at these buckets takes little more time and memory than an exact one."""
        exact, padded = self._cost(sizes, sizes), self._cost(sizes, buckets)
        return padded <= _MOST_SLOWDOWN * exact and self.has_room(sizes, buckets)

    def has_room(self, sizes: _Sizes, buckets: _Sizes) -> bool:
        """Whether it takes little more memory."""
        return self._largest(buckets) <= max(_MOST_GROWTH * self._largest(sizes), _FREE_BYTES)

    def _cost(self, sizes: _Sizes, buckets: _Sizes) -> float:
        copied = sum(_elements(buckets, x) for x in self._inputs)
        return copied + sum(
            count * _cost_of(node, sizes if node.op.skips_padding else buckets)
            for node, count in self._nodes
        )

    def _largest(self, sizes: _Sizes) -> int:
        """Returns the bytes of the largest array, or a share of all that is held to the end."""
        arrays = (x for node, _ in self._nodes for x in node.outputs)
        edges = sum(_bytes(sizes, x) for x in self._edges)
        return max([edges // _ARRAYS_AT_ONCE, *(_bytes(sizes, x) for x in arrays)])


def _elements(sizes: _Sizes, x: Shaped) -> int:
    return math.prod(abs(evaluate(size, sizes)) for size in x.shape)


def _bytes(sizes: _Sizes, x: Shaped) -> int:
    return _elements(sizes, x) * x.dtype.itemsize


def _cost_of(node: Node, sizes: _Sizes) -> float:
    op, elements = node.op, functools.partial(_elements, sizes)
    result, operands = sum(map(elements, node.outputs)), list(map(elements, node.inputs))
    if op.axes.is_view:
        return 0
    if op.indexed_size or not isinstance(op.axes, Sized):
        return result * (1 if op.rowwise else _UNKNOWN_COST)
    # For a product of two matrices this is the count of multiplications.
    products = math.sqrt(math.prod(operands[:2]) * result) / _PRODUCTS_IN_A_UNIT
    if op.skips_padding:
        return products if op.takes_panels else 0
    passes = max(result, *operands, 0) * (1 if op.rowwise else _UNKNOWN_COST)
    return passes + (2 * products if len(operands) > 1 else 0)
