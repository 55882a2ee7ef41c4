"""`RepackingOp`: a product that is faster once its weight has been laid out anew."""

from collections.abc import Callable
from dataclasses import dataclass

from maxjax._kit.op import Op


@dataclass(frozen=True, eq=False, kw_only=True)
class RepackingOp(Op):
    """An op of `(x, matrix, *options)`, which a model on a CPU replaces if the matrix is a weight.

    Attributes:
        suits: Says whether to, from the same arguments with types for operands.
        repack: Takes `(matrix, *options)` and gives a list of arrays. It runs once, at load.
        repacked: Takes `(x, those arrays, *options)`, and gives this op's result.
    """

    suits: Callable[..., bool]
    repack: Op
    repacked: Op
